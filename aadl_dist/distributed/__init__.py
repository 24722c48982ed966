"""Everything that knows of ranks: who holds what, and how they talk."""
