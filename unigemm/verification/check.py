"""Verifies results where they lie."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unigemm.arrays import describe
from unigemm.arrays.numpy_library import is_plain, plain_copy
from unigemm.device import HOST
from unigemm.dtypes import RESULTS
from unigemm.errors import InvalidProblem
from unigemm.groups import group_pointers, group_rows, group_steps, no_group, one_group
from unigemm.host_memory import fetcher
from unigemm.layout import ArraySpec
from unigemm.problem import GemmProblem
from unigemm.spec import OFFSETS, B, C, D, GemmSpec
from unigemm.storage import Stored, in_portable_packing
from unigemm.transfer import destination, idle_stream, to_numpy, upload
from unigemm.validation import Form
from unigemm.verification.compare import compare
from unigemm.verification.report import Verification
from unigemm.verification.tiles import Reader, Tile, all_tiles, sampled_tiles
from unigemm.verification.tolerances import Allowance, allowance


def check(
    form: Form,
    spec: GemmSpec,
    pointers: Sequence[int],
    allowed: Allowance,
    *,
    sampled: bool,
    explain: bool = True,
    written: ArraySpec | None = None,
) -> Verification:
    """Verifies the product `spec` at `pointers`, once the current stream has written it.

    Without `explain`, no cause is sought for a result that is only suspect. `written` is how the result lies, if not
    as `spec.d`.
    """
    device = form.device
    if not spec.d.size:
        return Verification("passed", None, 0, 0, 0, 0.0)
    weights = in_portable_packing(Stored(spec.right, (), pointers[B:C], form.library, device))
    pointers = [*pointers[:B], *weights.pointers, *pointers[C:]]
    with device.current():
        fetch = fetcher(device, idle_stream(form.library, device, "verify a result"))
        reader = Reader(spec, pointers, fetch, written or spec.d, slice(0, spec.m))
        return compare(spec, _parts(reader, sampled), allowed, gpu=device is not HOST, explain=explain)


def _parts(whole: Reader, sampled: bool) -> Iterator[tuple[Reader, Tile]]:
    """The tiles to compare, each with the plain product that it is part of."""
    for reader in _groups(whole, sampled):
        for tile in (sampled_tiles if sampled else all_tiles)(reader.spec, reader.rows):
            yield reader, tile


def _groups(whole: Reader, sampled: bool) -> Iterator[Reader]:
    """A sample has the first, the largest and the last group that has rows, and any rows beyond them."""
    spec = whole.spec
    if not spec.offsets:
        yield whole
        return
    *rows, beyond = group_rows(spec, whole.pointers[OFFSETS], whole.fetch)
    sizes = {group: run.stop - run.start for group, run in enumerate(rows) if run.stop > run.start}
    plain, steps = one_group(spec), group_steps(spec)
    for group in sorted({min(sizes), max(sizes, key=sizes.__getitem__), max(sizes)}) if sampled and sizes else sizes:
        yield whole._replace(spec=plain, pointers=group_pointers(whole.pointers, steps, group), rows=rows[group])
    if beyond.stop > beyond.start:
        yield whole._replace(spec=no_group(spec), rows=beyond)


def verify(problem: GemmProblem, d: Any, *, tolerances: Any = None) -> Verification:
    """Checks every element of anyone's result `d` against float64 arithmetic.

    The bounds are those of the problem's device, precision and result dtype; `d` may be on any device.
    """
    problem = as_problem(problem)._current()
    form, spec = problem._form, problem.spec
    allowed = allowance(tolerances, spec.d.dtype)
    if hasattr(d, "detach"):
        d = d.detach()
    elif isinstance(d, np.generic) or (isinstance(d, np.ndarray) and not is_plain(d)):
        d = plain_copy(np.asarray(d))
    pointer, given, device, _ = describe(d, "d", RESULTS)
    if given.shape != form.shape:
        raise InvalidProblem(f"d has shape {given.shape}, but the problem's result has shape {form.shape}")
    if spec.c and spec.d.size and problem._pointers[C] in (pointer, problem._pointers[D]):
        raise InvalidProblem("out is c, so the product has overwritten c; verify with a copy of c, or run(verify=True)")
    if device is not form.device:
        d = upload(to_numpy(d), *destination(form.library, form.device))
        pointer, given, _, _ = describe(d, "d", RESULTS)
    strides = iter(stride for size, stride in zip(given.shape, given.strides, strict=True) if size != 1)
    layout = ArraySpec(given.dtype, spec.d.shape, tuple(0 if size == 1 else next(strides) for size in spec.d.shape))
    return check(form, spec, problem._pointers_to(pointer), allowed, sampled=False, written=layout)


def as_problem(problem: object) -> GemmProblem:
    """`problem`, or an error if it is not one."""
    if not isinstance(problem, GemmProblem):
        hint = "spec.random(device) makes one" if isinstance(problem, GemmSpec) else "unigemm.matmul takes arrays"
        raise InvalidProblem(f"problem is a {type(problem).__name__}, not a GemmProblem; {hint}")
    return problem
