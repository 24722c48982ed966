"""Tensors of one rank: its shards, and the vectors that are kept beside them."""
