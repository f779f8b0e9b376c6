"""Tuning: timing the candidates for a spec, and remembering the best. docs/tuning.md describes it."""
