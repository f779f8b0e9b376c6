"""Products by int4 and uint4 weights on Hopper (sm_90), and the packing that they read. See docs/int4.md."""
