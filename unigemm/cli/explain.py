"""unigemm explain."""

from typing import Annotated

import typer

from unigemm import explanation
from unigemm.cli.flags import DeviceFlag, JsonFlag, ProblemFlags, print_json, with_problem_flags


@with_problem_flags
def explain(
    flags: ProblemFlags,
    device: DeviceFlag = None,
    arch: Annotated[
        str | None, typer.Option(help="Say what is expected of a card that is not here: gfx942, sm_90, ...")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show each backend's kernel for a problem, the rewrites it needs, or why it refuses."""
    explained = explanation.explain(flags.to_spec(), device=device, arch=arch)
    if as_json:
        print_json(explained.to_dict())
    else:
        typer.echo(explained)
