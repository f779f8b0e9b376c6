"""Portable kernels. Each compiles for NVIDIA and AMD GPUs alike."""

from collections.abc import Callable
from typing import Any

import triton

jit: Callable[[Callable[..., Any]], Any] = triton.jit
