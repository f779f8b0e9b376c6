"""Verification: compares a result with float64 arithmetic on the host."""
