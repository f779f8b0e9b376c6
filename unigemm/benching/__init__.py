"""Verifies and times a workload on every backend, on one GPU or many."""
