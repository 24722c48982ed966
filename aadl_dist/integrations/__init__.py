"""Callbacks for training frameworks. Each module imports its framework, so import it by name."""
