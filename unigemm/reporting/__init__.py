"""Compares the results of runs, as a page, a table or a gate."""
