"""What unigemm costs the host on a CUDA GPU: a repeated call, planning, and the first-use check."""

import functools
import itertools
import time

import cupy
import torch
from timing import report, wall_us

import unigemm
from unigemm import GemmProblem, trust


def repeated_calls(side):
    a, b, out = (torch.randn(side, side, device="cuda", dtype=torch.float16) for _ in range(3))
    others = itertools.cycle([a, a.clone()])
    plan = unigemm.plan(GemmProblem(a, b, out=out))
    x, y = cupy.from_dlpack(a), cupy.from_dlpack(b)
    cupy_plan = unigemm.plan(GemmProblem(x, y, out=cupy.from_dlpack(out)))
    rivals = {
        "torch.mm with out": lambda: torch.mm(a, b, out=out),
        "torch.mm": lambda: torch.mm(a, b),
        "cupy.matmul": lambda: cupy.matmul(x, y),
        "plan() with out": plan,
        "plan() with out, with CuPy": cupy_plan,
        "plan(a=a, out=out)": lambda: plan(a=next(others), out=out),
        "run(GemmProblem(a, b))": lambda: unigemm.run(GemmProblem(a, b)),
        "matmul(a, b)": lambda: unigemm.matmul(a, b),
        "matmul(a, b) with CuPy": lambda: unigemm.matmul(x, y),
    }
    times = wall_us(rivals, 200, torch.cuda.synchronize)
    for ours, rival, most in [
        ("plan() with out", "torch.mm with out", 0.5),
        ("plan() with out, with CuPy", "torch.mm with out", 0.5),
        ("plan(a=a, out=out)", "torch.mm with out", None),
        ("run(GemmProblem(a, b))", "torch.mm", 1.5),
        ("matmul(a, b)", "torch.mm", None),
        ("matmul(a, b) with CuPy", "cupy.matmul", None),
    ]:
        report(f"{side} cubed on {plan.backend}: {ours}", times[ours], times[rival], rival, most)


def first_use(side, layout):
    a, b, out = (torch.randn(side, side, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    problem = GemmProblem(a, b.T if layout == "column-major" else b, out=out)

    def first_call(verify):
        trust.RECORDS.clear()
        problem._form.trusted.clear()
        unigemm.run(problem, verify=verify)
        torch.cuda.synchronize()

    first_call(False)
    start = time.perf_counter()
    first_call("first")
    very_first = (time.perf_counter() - start) * 1000
    times = wall_us({verify: functools.partial(first_call, verify) for verify in ("first", False)})
    added, verdict = (
        (times["first"] - times[False]) / 1000,
        "met" if times["first"] - times[False] <= 5000 else "MISSED",
    )
    print(f"first-use check at {side} cubed, {layout} b: adds {added:.2f} ms  target 5 ms: {verdict}")
    print(f"    the first of them added {very_first - times[False] / 1000:.2f} ms")


def planning():
    b, rows = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), itertools.count(1025)
    times = wall_us({"plan": lambda: unigemm.plan(GemmProblem(b[: next(rows)], b.T))}, 10)
    print(f"planning for a new m: {times['plan']:.0f} us")


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for layout in ("column-major", "row-major"):
        first_use(8192, layout)
    for side in (64, 512, 768):
        repeated_calls(side)
    planning()
