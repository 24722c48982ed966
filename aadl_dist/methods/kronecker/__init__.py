"""Whitening matrices by Kronecker factors, for "preconditioned" and "quasi_newton"."""
