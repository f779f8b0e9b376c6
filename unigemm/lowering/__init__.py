"""Lowering: rewrites a spec, on its own device and within its precision, until a kernel takes it."""
