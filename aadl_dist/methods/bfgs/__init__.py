"""The parts of the "quasi_newton" type."""
