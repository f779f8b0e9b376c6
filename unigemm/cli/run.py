"""unigemm run."""

import enum
import math
import statistics
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import unigemm
from unigemm.cli.files import check_output, read_array, write_array
from unigemm.cli.flags import DeviceFlag, JsonFlag, ProblemFlags, flag_names, print_json, with_problem_flags
from unigemm.dtypes import FOUR_BIT, OPERANDS, WIDE_FLOATS, dtype_name
from unigemm.errors import InvalidProblem
from unigemm.host_numbers import round_to
from unigemm.plugins import find_device, registry
from unigemm.problem import GemmProblem
from unigemm.quantized import Quantized
from unigemm.running import Plan
from unigemm.verification.check import check
from unigemm.verification.report import Verification
from unigemm.verification.tolerances import allowance

_TIMING_US = 200_000  # spent on repeats, unless one call takes longer
_ROUNDS = 5
_FOR_RANDOM_DATA = ("m", "n", "k", "batch", "groups", "a_strides", "b_strides", "out_strides", "beta", "bias", "spec")


class Check(enum.StrEnum):
    ALL = "all"
    SAMPLE = "sample"
    NONE = "none"


def _file(name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel="Files", show_default=False)


def _operand(flags: ProblemFlags, role: str, source: str, scale: str | None, transposed: bool) -> Any:
    """An operand from files: as it is stored, or cast or quantized if the flags ask for another dtype."""
    wanted, block = getattr(flags, f"{role}_dtype") or flags.dtype, flags.block(role)
    wanted = wanted and dtype_name(wanted, f"--{role}", (*OPERANDS, *FOUR_BIT))
    values = read_array(f"--{role}", source, wanted)
    scales = read_array(f"--{role}-scale", scale) if scale else None
    if transposed:
        values = values.mT if values.ndim > 1 else values
        scales = scales.mT if scales is not None and scales.ndim > 1 else scales
    stored = values.dtype.name
    if stored in WIDE_FLOATS and wanted not in (None, *WIDE_FLOATS):
        return unigemm.quantize(values, wanted, block=block, scale=scales)
    if wanted in FOUR_BIT or scales is not None:
        return Quantized(values, scales, block=block, dtype=wanted)
    if block:
        raise InvalidProblem(
            f"--{role}-block is given, but {source} has no scales; give --{role}-scale or --{role}-dtype"
        )
    if wanted in (None, stored):
        return values
    if values.dtype.kind in "cOSU" or values.dtype.names:
        raise InvalidProblem(f"--{role} holds {stored}, which cannot become {wanted}; save real numbers")
    exact = values.astype(np.float64)
    with np.errstate(over="ignore"):
        converted = round_to(exact, wanted)
    if (np.isinf(converted) & np.isfinite(exact)).any():
        raise InvalidProblem(f"--{role} holds values beyond the range of {wanted}; use a wider dtype")
    if wanted not in WIDE_FLOATS and (converted.astype(np.float64) != exact).any():
        raise InvalidProblem(
            f"--{role} holds {stored} values that {wanted} does not have; save floats to quantize them"
        )
    return converted


def _time_us(plan: Plan, problem: GemmProblem, out: Any) -> float:
    """The median time of a call, launched back to back."""
    device = problem._form.device

    def mean_of(calls: int) -> float:
        def work() -> None:
            for _ in range(calls):
                plan(out=out)

        with device.current():
            return device.time_us(work, problem._form.stream()) / calls

    first = mean_of(1)
    calls = int(min(200, _TIMING_US / _ROUNDS / max(first, 1)))
    return statistics.median(mean_of(calls) for _ in range(_ROUNDS)) if calls else first


def _verified(problem: GemmProblem, result: Any, how: Check, tolerances: str | None) -> Verification | None:
    if how is Check.SAMPLE:
        written = problem.replace(out=result)
        allowed = allowance(tolerances, problem.spec.d.dtype)
        return check(written._form, written.spec, written._pointers, allowed, sampled=True)
    return unigemm.verify(problem, result, tolerances=tolerances) if how is Check.ALL else None


@with_problem_flags
def run(
    flags: ProblemFlags,
    a: Annotated[str | None, _file("--a", "The m x k operand: X.npy, X.safetensors or X.safetensors:NAME.")] = None,
    b: Annotated[str | None, _file("--b", "The k x n operand. Floats are quantized to a narrow --b-dtype.")] = None,
    a_scale: Annotated[str | None, _file("--a-scale", "The scales of a.")] = None,
    b_scale: Annotated[str | None, _file("--b-scale", "The scales of b.")] = None,
    transpose_b: Annotated[bool, _file("--transpose-b", "The files hold b and its scales as n x k.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="For the result.", rich_help_panel="Files")
    ] = None,
    init: Annotated[str, typer.Option(help="Random data: normal, exact (no sum rounds), ones, heavy, ...")] = "normal",
    seed: Annotated[int, typer.Option(min=0, help="Of the random data.")] = 0,
    verify: Annotated[Check, typer.Option(help="Which elements to check against float64.")] = Check.ALL,
    tolerances: Annotated[str | None, typer.Option(help="ck, for Composable Kernel's fixed table.")] = None,
    device: DeviceFlag = None,
    backend: Annotated[str | None, typer.Option(help="Use only this backend.")] = None,
    algo: Annotated[str | None, typer.Option(help="Use only this kernel, as explain or tune lists it.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run, verify and time one product: by default fp8 x int4 at 3840x4096x4096, on the best device."""
    place = find_device(device or registry().devices()[0])
    sources = [source for source in (a, b, a_scale, b_scale) if source]
    if not (sources or transpose_b):
        problem = flags.to_spec().random(place.name, seed, init=init)
    elif not (a and b):
        raise InvalidProblem(f"{'--b' if a else '--a'} is missing; name files for both operands, or for neither")
    elif unused := [name for name in flags.given if name in _FOR_RANDOM_DATA]:
        raise InvalidProblem(f"{flag_names(unused)} cannot go with --a and --b, whose files set the problem")
    else:
        names = ("alpha", "activation", "out_dtype", "precision")
        options = {name: getattr(flags, name) for name in names if name in flags.given}
        operands = _operand(flags, "a", a, a_scale, False), _operand(flags, "b", b, b_scale, transpose_b)
        problem = GemmProblem(*operands, **options).to(place)
    if output:
        check_output(output, problem.spec.d.dtype, sources)
    allowance(tolerances, problem.spec.d.dtype)

    plan = unigemm.plan(problem, backend=backend, algo=algo, verify=verify is not Check.NONE and "first")
    result = plan()
    found = _verified(problem, result, verify, tolerances)
    # A simulator's time says nothing of the hardware.
    time_us = None if place.hardware.simulated else _time_us(plan, problem, result)
    wrong = found is not None and found.verdict == "failed"
    if output and not wrong:
        write_array(output, unigemm.to_numpy(result))

    tflops = problem.spec.flops / time_us / 1e6 if time_us else None
    described = f"{place} ({place.hardware.model}{', simulated' * place.hardware.simulated})"
    if as_json:
        error = found.relative_error if found is not None and math.isfinite(found.relative_error) else None
        ran = {"device": described, "backend": plan.backend, "kernel": plan.kernel, "steps": plan.steps}
        measured = {"time_us": time_us, "tflops": tflops, "error": error, "verdict": getattr(found, "verdict", None)}
        print_json({"spec": problem.spec.to_dict(), **ran, **measured})
    else:
        rows = [("problem", problem.spec), ("device", described), ("backend", plan.backend), ("kernel", plan.kernel)]
        rows += [("rewrite", step) for step in plan.steps]
        rows += [("time", f"{time_us:,.1f} us"), ("speed", f"{tflops:.4g} TFLOP/s")] if time_us else []
        rows += [("check", "not verified" if found is None else found)]
        typer.echo("\n".join(f"{label:8} {value}" for label, value in rows))
    if wrong:
        raise typer.Exit(1)
