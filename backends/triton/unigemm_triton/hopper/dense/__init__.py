"""Dense products that arithmetic limits, on Hopper: scaled fp8, and float32 in narrow parts. See docs/dense.md."""
