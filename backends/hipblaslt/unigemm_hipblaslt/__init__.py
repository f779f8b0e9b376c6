"""HIP devices and the hipBLASLt backend: two plugins, so that a missing library does not hide the devices."""

INSTALL = 'install the extra for AMD: pip install ".[rocm]" in the unigemm checkout'
INSTALL_ROCM = "install ROCm 7 or later, and set ROCM_PATH if it is not in /opt/rocm"
