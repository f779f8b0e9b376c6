"""Workloads: the distinct problems of a model, a log or a list, each with its number of calls."""
