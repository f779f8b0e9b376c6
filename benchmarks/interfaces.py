"""Device time through `Plan`, `run` and `matmul`, with torch and with CuPy, on sizes that no estimate was fitted to."""

import functools
from importlib import import_module

from timing import report

import unigemm
from unigemm import GemmSpec
from unigemm.benching.torch_rival import torch_call
from unigemm.plugins import find_device
from unigemm.timing import cold_problems, time_in_turns
from unigemm.workloads.describing import summary

SPECS = [
    "m=7 n=5120 k=3584 a=bfloat16",
    "m=12 n=2304 k=9216 a=float16 bias=float16",
    "m=16 n=3584 k=3584 a=float8_e4m3fn a_block=[1,-1] b_block=[-1,1] d=bfloat16",
    "m=2000 n=3584 k=5120 a=float8_e4m3fn a_block=[1,-1] b_block=[-1,1] d=bfloat16",
    "m=2900 n=3100 k=2700 a=float32",
    "m=900 n=1100 k=1300 a=float32",
    "m=384 n=384 k=512 batch=24 a=float32",
    "m=144 n=208 k=336 a=float16",
    "m=150 n=150 k=80 batch=20 a=bfloat16",
    "m=1234 n=2345 k=1357 a=float16",
]


def calls(problems):
    return {
        "Plan": [unigemm.plan(x) for x in problems],
        "run": [functools.partial(unigemm.run, x) for x in problems],
        "matmul": [functools.partial(unigemm.matmul, x.a, x.b, bias=x.bias, out=x.out) for x in problems],
    }


def compare(spec, device):
    times = {}
    for name in ("torch", "cupy"):
        library = import_module(f"unigemm.arrays.{name}_library").LIBRARY
        problems = cold_problems(spec, device, library)
        rivals = {f"{name} {way}": each for way, each in calls(problems).items()}
        rivals |= {"rival": [torch_call(x)[1] for x in problems]} if name == "torch" else {}
        times |= {way: timing.device_us for way, timing in time_in_turns(rivals, device, library, 5).items()}
    theirs, worst = times.pop("rival"), max(times, key=times.get)
    report(f"{summary(spec)}, slowest by {worst}", times[worst], theirs, "torch", 1.03)


if __name__ == "__main__":
    for text in SPECS:
        compare(GemmSpec.parse(text), find_device("cuda:0"))
