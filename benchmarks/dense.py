"""Device time of the Hopper dense kernel beside torch: scaled fp8, and float32 on tensor cores."""

import functools
import multiprocessing

from timing import cold_copies, random_tensor, report, sustained_us

import unigemm
from unigemm import GemmProblem, GemmSpec, Quantized
from unigemm.absent import AbsentDevice
from unigemm.lowering.search import search
from unigemm_cublaslt.hardware import TYPICAL_CARDS
from unigemm_triton.hopper.dense.support import formats_for
from unigemm_triton.hopper.dense.variants import variants_of

NO_SLOWER = 1.03
FP8 = "float8_e4m3fn"


def by_rows(m, n, k):
    return GemmSpec(m, n, k, a=FP8, a_block=(1, -1), b_block=(-1, 1), d="bfloat16")


def by_blocks(m, n, k, a_scale=None):
    """By default the scales lie as torch needs them."""
    scales = {"a_scale": a_scale or f"float32:1,{m}", "b_scale": f"float32:1,{k // 128}"}
    return GemmSpec(m, n, k, a=FP8, a_block=(1, 128), b_block=(128, 128), d="bfloat16", **scales)


def normwise(*sizes, **options):
    return GemmSpec(*sizes, precision="normwise", **options)


# Each has a name, a spec, and the target for our time over torch's.
CASES = [
    ("fp8, row scales", by_rows(3840, 4096, 4096), 1 / 1.15),
    ("fp8, block scales", by_blocks(3840, 4096, 4096), 1 / 1.15),
    ("fp8, row-major block scales", by_blocks(3840, 4096, 4096, "float32"), 1 / 1.15),
    *(("float32", GemmSpec(size, size, size), 1 / 1.8) for size in (4096, 8192)),
    *(("normwise", normwise(size, size, size), 1 / 3.5) for size in (4096, 8192)),
    *(
        (f"fp8, {name} scales", spec(*sizes), NO_SLOWER)
        for name, spec in (("row", by_rows), ("block", by_blocks))
        for sizes in [(4096, 7168, 2048), (1000, 5120, 3072), (384, 14336, 4096), (6000, 2048, 512)]
    ),
    *(("float32", GemmSpec(*sizes), NO_SLOWER) for sizes in [(1024,) * 3, (2048,) * 3, (4096, 4096, 256)]),
    ("float32", GemmSpec(256, 8192, 4096), NO_SLOWER),
    ("float32", GemmSpec(3001, 2999, 1001), NO_SLOWER),
    ("float32", GemmSpec(512, 512, 512, batch=32), NO_SLOWER),
    ("float32, row-major b", GemmSpec(4096, 4096, 4096, b="float32:4096,1"), NO_SLOWER),
    ("normwise, row-major b", normwise(4096, 4096, 4096, b="float32:4096,1"), NO_SLOWER),
]


def compile_ahead(spec):
    """Leaves in Triton's cache what an H100 will need. It starts no GPU."""
    from unigemm_triton.hopper.dense.calls import calls_for

    card = next(card for card in TYPICAL_CARDS if card.arch == "sm_90")
    chosen = search(spec, AbsentDevice(card)).best.offer.kernel
    for formats in formats_for(spec, card):
        for variant in variants_of(formats):
            for call, _ in calls_for(spec, variant, card) if variant.name == chosen else ():
                call.compile(card)


def rivals_for(spec):
    """Our plans and torch's calls, on the same operands. They share one result."""
    out, rivals = random_tensor(spec.d), {"ours": [], "torch": []}
    for _ in range(cold_copies(spec.a.nbytes + spec.b.nbytes)):
        a, b = random_tensor(spec.a), random_tensor(spec.b)
        theirs = functools.partial(torch.matmul, a, b, out=out)
        if spec.a_scale:
            scales = random_tensor(spec.a_scale, "rand"), random_tensor(spec.b_scale, "rand")
            laid_out = scales[0].T.contiguous().T, scales[1]
            theirs = functools.partial(torch._scaled_mm, a, b, *laid_out, out_dtype=out.dtype, out=out)
            a, b = Quantized(a, scales[0], block=spec.a_block), Quantized(b, scales[1], block=spec.b_block)
        rivals["ours"].append(unigemm.plan(GemmProblem(a, b, out=out, precision=spec.precision)))
        rivals["torch"].append(theirs)
    return rivals


def compare(name, spec, most):
    rivals = rivals_for(spec)
    times = sustained_us(rivals, launches=16 if spec.a_scale or spec.flops < 2**35 else 2)
    sizes = "x".join(map(str, (*spec.batch_shape, spec.m, spec.n, spec.k)))
    plan = rivals["ours"][0]
    kernel = plan.kernel.removeprefix("hopper dense ") if plan.backend == "triton" else plan.backend
    report(f"{name} {sizes} on {kernel}", times["ours"], times["torch"], "torch", round(most, 3))


def compare_errors(size=4096):
    """The error in norm on normal data, and the time when one subnormal calls for native arithmetic."""
    a, b = torch.randn(size, size, device="cuda"), torch.randn(size, size, device="cuda").T
    exact, out = a.double() @ b.double(), torch.empty_like(a)
    plans = {name: unigemm.plan(GemmProblem(a, b, out=out, precision=name)) for name in ("full", "normwise")}
    theirs = functools.partial(torch.mm, a, b, out=out)
    for name, call in (plans | {"torch": theirs}).items():
        print(f"error in norm at {size} cubed, {name}: {float((call() - exact).norm() / exact.norm()):.2e}")
    a[0, 0] = 1e-40
    times = sustained_us({"ours": [plans["full"]], "torch": [theirs]}, launches=1)
    report(f"float32 {size} cubed with a subnormal", times["ours"], times["torch"], "torch")


if __name__ == "__main__":
    with multiprocessing.Pool(5) as pool:
        compiling = pool.map_async(compile_ahead, [spec for _, spec, _ in CASES], 1)
        import torch

        compiling.get()
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for case in CASES:
        compare(*case)
    compare_errors()
