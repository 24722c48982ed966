"""Anderson acceleration. Start with `classical.py`, which holds the whole method."""
