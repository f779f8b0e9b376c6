"""What a server does to a library: threads, many calls, many shapes, a full memory, and a fork."""

import concurrent.futures
import gc
import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
from oracle import host

import unigemm
from unigemm import GemmProblem, GemmSpec
from unigemm.problem import FORMS

MIB = 1 << 20


@pytest.fixture(autouse=True)
def real_card(gpu):
    if gpu.hardware.simulated or not (hasattr(gpu, "torch") or hasattr(gpu, "cupy")):
        pytest.skip("it needs a real card, with torch or CuPy")


def pool_bytes(gpu):
    return (
        gpu.torch.cuda.memory_reserved() if hasattr(gpu, "torch") else gpu.cupy.get_default_memory_pool().total_bytes()
    )


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_8_threads_on_4_streams_match_serial_results(gpu):
    texts = [
        "m=16 n=64 k=32767 a=float16",  # padded, and split along k
        "m=64 n=256 k=512 a=float8_e4m3fn a_block=[1,-1] b_block=[-1,1] bias=bfloat16 d=bfloat16",
        "m=16 n=256 k=1024 a=float8_e4m3fn a_block=[1,-1] b=int4 b_block=[128,1] d=bfloat16",
        "m=32 n=32 k=32 a=bfloat16",
    ]
    work = [[gpu.random(GemmSpec.parse(text), seed) for text in texts] for seed in range(8)]
    serial = [[host(unigemm.run(problem)) for problem in problems] for problems in work]
    streams = [gpu.new_stream() for _ in range(4)] * 2

    def repeat(problems, stream):
        return [[unigemm.run(problem, stream=stream) for problem in problems] for _ in range(50)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        threads = list(pool.map(repeat, work, streams))
    gpu.synchronize()
    for want, rounds in zip(serial, threads, strict=True):
        assert all((host(got) == right).all() for results in rounds for got, right in zip(results, want, strict=True))


def test_memory_is_flat_over_100000_calls(gpu):
    problems = [gpu.random(GemmSpec(64, 512, k, a="float16")) for k in (64, 8191)]

    def usage_after(calls):
        for turn in range(calls):
            unigemm.matmul(problems[turn % 10 == 0].a, problems[turn % 10 == 0].b)
        gpu.synchronize()
        return resident_bytes(), pool_bytes(gpu)

    (host_before, pool_before), (host_after, pool_after) = usage_after(2000), usage_after(100_000)
    assert host_after - host_before < 2 * MIB
    assert pool_after == pool_before


def test_memory_is_flat_over_10000_shapes(gpu, monkeypatch):
    monkeypatch.setattr(FORMS, "_capacity", 256)  # so that the cache is full from the start
    FORMS.clear()
    rows, weights, results = (gpu.array(np.ones(shape), "float16") for shape in ((16384, 512), (512, 64), (16384, 64)))

    def usage_after(sizes):
        for m in sizes:
            unigemm.matmul(rows[:m], weights, out=results[:m], backend=gpu.vendor_backend)
        gpu.synchronize()
        return resident_bytes(), pool_bytes(gpu)

    host_before, pool_before = usage_after(range(4100, 16384, 8))
    host_after, pool_after = usage_after([m for m in range(4100, 16384) if m % 8 != 4][:10_000])
    assert len(FORMS) == 256
    assert host_after - host_before < 8 * MIB  # the vendor's own cache of heuristics takes about 3 MiB
    assert pool_after == pool_before


def test_a_call_after_running_out_of_memory_works(gpu):
    side = int((gpu.hardware.memory_bytes / 4) ** 0.5) - 8
    column = gpu.array(np.ones((side, 1)), "float32")
    with pytest.raises(unigemm.OutOfMemory, match="the result"):
        unigemm.matmul(column, column.T)
    assert host(unigemm.matmul(column[:9].T, column[:9])) == 9


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_a_clear_error(gpu):
    problem, unplanned = gpu.random(GemmSpec(8, 8, 8)), gpu.random(GemmSpec(8, 8, 24))
    plan = unigemm.plan(GemmProblem(problem.a, problem.b, out=unigemm.run(problem)))
    want = host(plan())
    context = multiprocessing.get_context("fork")
    answers, sent = context.Pipe(False)

    def child():
        for call in (plan, lambda: unigemm.run(problem), lambda: unigemm.run(unplanned)):
            try:
                call()
                sent.send("no error")
            except Exception as error:
                sent.send(f"{type(error).__name__}: {error}")
        os._exit(0)

    process = context.Process(target=child)
    process.start()
    heard = [answers.recv() if answers.poll(10) else "no answer" for _ in range(3)]
    process.kill()
    assert all(answer.startswith("BackendError") and "after a fork" in answer for answer in heard), heard
    np.testing.assert_array_equal(host(plan()), want)
