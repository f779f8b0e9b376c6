"""Device time beside torch over a list of plain dense products, such as DeepBench's, as `run` serves them now.

unigemm tune shapes.csv  # leave this out for the untuned times
python benchmarks/shapes.py shapes.csv
"""

import functools
import statistics
import sys

import torch
from timing import cold_copies, device_us, random_tensor, report

import unigemm
from unigemm.workloads.describing import summary
from unigemm.workloads.sources import read_workload


def speed_up(spec):
    a, out = random_tensor(spec.a), random_tensor(spec.d)
    weights = [random_tensor(spec.b) for _ in range(cold_copies(spec.b.nbytes))]
    plans = [unigemm.plan(unigemm.GemmProblem(a, b, out=out)) for b in weights]
    rivals = {"ours": plans, "torch": [functools.partial(torch.matmul, a, b, out=out) for b in weights]}
    times = device_us(rivals, launches=2)
    report(f"{summary(spec)} on {plans[0].backend}{', tuned' * plans[0].tuned}", *times.values(), "torch", 1.03)
    return times["torch"] / times["ours"]


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    gains = [speed_up(spec) for spec in read_workload(sys.argv[1]).specs]
    print(f"{len(gains)} products: {statistics.geometric_mean(gains):.3f}x torch's speed  target after tuning: 1.1x")
    print(f"the worst: {min(gains):.3f}x")
