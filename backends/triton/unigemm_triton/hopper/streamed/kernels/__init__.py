"""One Gluon kernel, written for one thread as `hopper.kernels` describes. `V` is always the `Variant`."""
