"""Executes AMD GPU machine code on a CPU, under the real hip-python and the real hipBLASLt. See README.md."""

#: The `Runtime` of a process that the script `run` started, and otherwise None.
attached = None
