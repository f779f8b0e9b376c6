"""The conformance matrix: every case on every backend. docs/conformance.md describes it."""
