"""Device time on a CUDA GPU beside torch: dense products, and the portable fp8 x int4 kernel."""

import functools

import torch
from timing import cold_copies, device_us, report, sustained_us

import unigemm
from unigemm.plugins import find_device, transforms_for

DENSE = {
    "bfloat16": [
        *[(64, 64, 64), (256, 256, 256), (512, 512, 256), (1024, 1024, 1024), (1, 4096, 4096), (16, 28672, 4096)],
        *[(128, 4096, 14336), (3840, 4096, 4096), (8192, 8192, 8192)],
    ],
    "float16": [(128, 768, 128), (200, 5120, 3200), (4096, 4096, 4096)],
    "float32": [(64, 64, 64), (256, 256, 128), (2048, 2048, 2048)],
    "float64": [(64, 64, 64), (2048, 2048, 2048)],
    "int8": [(4096, 4096, 4096)],
    "float8_e4m3fn": [(16, 4096, 4096), (3840, 4096, 4096)],
}
UNALIGNED = [("bfloat16", 4096, 50257, 768), ("float16", 4096, 4096, 4095), ("bfloat16", 4097, 4097, 4097)]
RAGGED = [(35, 8457, 1760), (1760, 7133, 1760), (333, 777, 555), (2048, 130, 1023)]  # in float16
INT4 = [(16, 4096, 4096), (16, 28672, 4096)]


def random(shape, dtype):
    return (torch.randn(shape, device="cuda") * (40 if dtype == "int8" else 1)).to(getattr(torch, dtype))


def dense_rivals(dtype, m, n, k):
    """Our plans and torch's calls, on the same operands."""
    result = getattr(torch, {"int8": "int32", "float8_e4m3fn": "bfloat16"}.get(dtype, dtype))
    one = torch.ones((), device="cuda")
    theirs = {
        "int8": torch._int_mm,
        "float8_e4m3fn": functools.partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=result),
    }.get(dtype, torch.mm)
    rivals = {"ours": [], "torch": []}
    for _ in range(cold_copies((m + n) * k * getattr(torch, dtype).itemsize)):
        a, b, out = random((m, k), dtype), random((n, k), dtype).T, torch.empty(m, n, dtype=result, device="cuda")
        rivals["ours"].append(unigemm.plan(unigemm.GemmProblem(a, b, out=out)))
        rivals["torch"].append(functools.partial(theirs, a, b, out=out))
    return rivals


def compare_dense(dtype, m, n, k, most):
    rivals = dense_rivals(dtype, m, n, k)
    times = sustained_us(rivals, launches=4) if m * n * k > 2**35 else device_us(rivals)
    report(f"{dtype} {m}x{n}x{k} on {rivals['ours'][0].backend}", times["ours"], times["torch"], "torch", most)


def portable_plans(m, n, k):
    """Plans for the portable kernel, on weights that are left in the portable packing."""
    transforms_for(find_device("cuda:0")).packing = lambda weights: None
    plans = []
    for _ in range(cold_copies(n * k // 2)):
        x = unigemm.quantize(random((m, k), "bfloat16"), "float8_e4m3fn", block=(1, -1))
        w = unigemm.quantize(random((n, k), "bfloat16").T, "int4", block=(128, 1))
        problem = unigemm.GemmProblem(x, w, out=torch.empty(m, n, dtype=torch.bfloat16, device="cuda"))
        plans.append(unigemm.plan(problem, backend="triton"))
    assert plans[0].kernel.startswith("portable")
    assert unigemm.verify(problem, plans[-1]())
    return plans


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for dtype, shapes in [*DENSE.items(), ("float16", RAGGED)]:
        for shape in shapes:
            compare_dense(dtype, *shape, most=1.03)
    for case in UNALIGNED:
        compare_dense(*case, most=0.28)
    for m, n, k in INT4:
        times = device_us({"ours": portable_plans(m, n, k), "torch": dense_rivals("bfloat16", m, n, k)["torch"]})
        report(f"portable fp8 x int4 {m}x{n}x{k}", times["ours"], times["torch"], "torch bf16", 1)
