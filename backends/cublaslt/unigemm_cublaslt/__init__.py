"""CUDA devices and the cuBLASLt backend: two plugins, so that a missing library does not hide the devices."""

INSTALL = 'install the extra for your driver: pip install ".[cuda13]" or ".[cuda12]" in the unigemm checkout'
