"""Puts the times that `int4.py --json` wrote into the tables of docs/int4.md, and draws its plot. It needs matplotlib.

    python benchmarks/int4_report.py TIMES.jsonl docs/int4.md

Each table follows a comment that names it.
"""

import json
import re
import sys
from pathlib import Path

from int4 import FOLDING, RIVALS, TUNED, UNTUNED, Case, any_peer, exact_peer, summary
from matplotlib import pyplot

LIBRARIES = {
    "humming_pdl": "Humming",
    "vllm_cutlass_tuned": "vLLM",
    "mslk": "MSLK",
    "machete_tuned": "Machete",
    "marlin": "Marlin",
    "torch_int4pack": "torch",
}


def library(name):
    return LIBRARIES[name.partition("/")[2]] if any_peer(name) else name


def cell(times, ours, is_rival):
    """Our time, then the fastest rival's."""
    if not times or ours not in times:
        return ""
    rival = min(filter(is_rival, times), key=times.get)
    return f"{times[ours]:.1f} / {times[rival]:.1f}" + f" {library(rival)}" * any_peer(rival)


def table(rows, a, shapes, ours="unigemm", is_rival=exact_peer, timing="back to back", group=128):
    yield from (f"| m | {' | '.join(f'{n} x {k}' for n, k in shapes)} |", "|---" * (1 + len(shapes)) + "|")
    for m in sorted({case.m for case in rows}):
        cells = [cell(rows.get(Case(a, m, *shape, group), {}).get(timing), ours, is_rival) for shape in shapes]
        if all(cells):
            yield f"| {m} | {' | '.join(cells)} |"


def tables(rows):
    """The lines of each, by its name."""
    found = {"summary": summary(list(rows.values()))}
    for a in RIVALS:
        found[a] = table(rows, a, TUNED)
        found[f"{a} apart"] = table(rows, a, TUNED, is_rival=any_peer, timing="apart")
        found[f"{a} other shapes"] = table(rows, a, UNTUNED)
        found[f"{a} group 32"] = table(rows, a, TUNED[:1], group=32)
        found[f"{a} zero points"] = table(rows, a, TUNED[:1], "unigemm zeros")
    return found | {
        "fast": table(rows, "fp8", TUNED, "unigemm fast", FOLDING.__contains__),
        "fast other shapes": table(rows, "fp8", UNTUNED, "unigemm fast", any_peer),
        "columns": table(rows, "fp8", TUNED, "unigemm columns", "dense fp8".__eq__),
        "columns fast": table(rows, "fp8", TUNED, "unigemm columns fast", lambda name: "dense" in name),
    }


def plot(rows, path):
    shapes = TUNED[0], TUNED[2]
    figure, panels = pyplot.subplots(len(RIVALS), len(shapes), figsize=(10, 7), layout="constrained")
    for a, line in zip(RIVALS, panels, strict=True):
        for shape, panel in zip(shapes, line, strict=True):
            cases = [case for case in rows if case.tuned and case.a == a and (case.n, case.k) == shape]
            times = {case.m: rows[case]["back to back"] for case in cases}
            for name in ("unigemm", *RIVALS[a]):
                points = [(m, found[name]) for m, found in sorted(times.items()) if name in found]
                style = {"color": "black", "linewidth": 2.2, "zorder": 3} if name == "unigemm" else {"linewidth": 1.2}
                label = library(name) + " (folds scales)" * (name in FOLDING)
                panel.loglog(*zip(*points, strict=True), marker=".", label=label, **style)
            panel.set(title=f"{a} x int4, n = {shape[0]}, k = {shape[1]}", xlabel="m", ylabel="µs")
            panel.set_xticks(list(times), map(str, times))
            panel.tick_params("x", which="minor", bottom=False)
            panel.grid(alpha=0.3)
        line[0].legend()
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def main(times_path, page_path):
    with open(times_path) as file:
        rows = {Case(*row["case"]): row | {"case": Case(*row["case"])} for row in map(json.loads, file)}
    page, found = Path(page_path), tables(rows)

    def filled(match):
        return "\n".join([f"<!-- {match[1]} -->", *found[match[1]], ""])

    page.write_text(re.sub(r"<!-- (.+) -->\n(?:\|.*\n)*", filled, page.read_text()))
    plot(rows, page.with_suffix(".svg"))


if __name__ == "__main__":
    main(*sys.argv[1:])
