"""Serves a grouped product with a kernel for plain ones, and with the offsets still unknown to the host.

Each group's weights multiply all the rows, and the group's own rows are kept. That multiplies the work by the number of
groups, so it is only for a backend that has no grouped kernel.
"""

from unigemm.device import Device
from unigemm.execution import chain
from unigemm.groups import group_steps, one_group
from unigemm.hookspec import Step
from unigemm.layout import FULL_ALIGNMENT, PORTABLE, ArraySpec, round_up
from unigemm.lowering.stages import SCRATCH_ALIGNMENT, transform_us
from unigemm.plugins import transforms_for
from unigemm.spec import OFFSETS, B, C, D, GemmSpec
from unigemm.storage import packing_of

STEP = "multiply all rows by each group, and keep its own"
_WORKSPACE = -1


def plain_spec(spec: GemmSpec) -> GemmSpec:
    """The product that is launched for each group, which writes to scratch memory."""
    return one_group(spec).replace(d=ArraySpec.dense(spec.d.dtype, spec.d.shape, pad=FULL_ALIGNMENT))


def total_us(spec: GemmSpec, plain_us: float, device: Device) -> float:
    """The time of it all, given that of one plain product."""
    return spec.groups * (plain_us + transform_us(0, device)) + transform_us(2 * spec.d.nbytes, device)


def assemble(spec: GemmSpec, plain: Step, device: Device) -> Step:
    """One launch for it all, given that of `plain_spec`."""
    steps, written = group_steps(spec), plain_spec(spec).d
    if spec.packing not in (None, PORTABLE) and any(steps[B:C]):
        steps[B:C] = (nbytes // spec.groups for nbytes in packing_of(spec.right, device).nbytes)
    used, calls = round_up(written.span[1], SCRATCH_ALIGNMENT), []
    for group in range(spec.groups + 1):
        if group < spec.groups:
            inputs = [(slot, group * step) for slot, step in enumerate(steps[:D])]
            calls.append((plain.launch, [*inputs, (_WORKSPACE, 0), (_WORKSPACE, used)]))
        keep = transforms_for(device).keep_group(spec, written, group)
        calls.append((keep.launch, [(_WORKSPACE, 0), (OFFSETS, 0), (D, 0)]))
    return Step(chain(calls), used + plain.workspace_bytes)
