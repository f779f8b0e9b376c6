"""unigemm's own kernels, written in Triton, for NVIDIA and AMD GPUs."""
