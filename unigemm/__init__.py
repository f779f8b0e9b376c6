"""One matrix product on NVIDIA, AMD or a CPU, on the fastest kernel that gets it right."""

from unigemm.checkpoints import Checkpoint, load_weights
from unigemm.errors import (
    BackendError,
    InvalidProblem,
    KernelWarning,
    OutOfMemory,
    UnigemmError,
    Unsupported,
    VerificationError,
)
from unigemm.explanation import Explanation, explain
from unigemm.hookspec import Offer, Refusal, hookimpl
from unigemm.plugins import devices
from unigemm.problem import GemmProblem
from unigemm.quantization import quantize
from unigemm.quantized import Quantized
from unigemm.recording import record
from unigemm.running import Plan, matmul, plan, run
from unigemm.spec import GemmSpec
from unigemm.transfer import to_numpy
from unigemm.tuning.contest import Tuning, tune
from unigemm.verification.check import verify
from unigemm.verification.report import Verification
from unigemm.verification.tolerances import TOLERANCES

__version__ = "0.1.0"

__all__ = [
    "TOLERANCES",
    "BackendError",
    "Checkpoint",
    "Explanation",
    "GemmProblem",
    "GemmSpec",
    "InvalidProblem",
    "KernelWarning",
    "Offer",
    "OutOfMemory",
    "Plan",
    "Quantized",
    "Refusal",
    "Tuning",
    "UnigemmError",
    "Unsupported",
    "Verification",
    "VerificationError",
    "devices",
    "explain",
    "hookimpl",
    "load_weights",
    "matmul",
    "plan",
    "quantize",
    "record",
    "run",
    "to_numpy",
    "tune",
    "verify",
]
