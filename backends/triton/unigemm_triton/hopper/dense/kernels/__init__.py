"""The kernels. `parts` is plain Triton. The others make up one Gluon kernel, in the manner of `hopper.kernels`."""
