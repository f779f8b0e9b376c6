"""Choosing kernels, trusting them, and setting them aside."""

import concurrent.futures
import copy
import importlib.metadata
import pickle
import types
import warnings

import numpy as np
import pytest
from oracle import assert_right, expected

import unigemm
from unigemm import GemmProblem, GemmSpec, KernelWarning, Offer, VerificationError, dispatch, plugins
from unigemm.cache import BoundedCache
from unigemm.host_memory import host_view
from unigemm.spec import A, B, C, D


def plugin(multiply, workspace_bytes=0):
    """A backend that always bids lowest, and writes `multiply(a, b, c)`."""
    launches = []

    @unigemm.hookimpl
    def unigemm_offers(spec, device):
        def launch(pointers, stream):
            launches.append(spec)
            a, b, d = host_view(pointers[A], spec.a), host_view(pointers[B], spec.b), host_view(pointers[D], spec.d)
            d[...] = multiply(a, b, host_view(pointers[C], spec.c) if spec.c else 0)

        return [Offer("eager", 0.0, lambda: launch, workspace_bytes)]

    module = types.ModuleType("outside")
    module.unigemm_offers, module.launches = unigemm_offers, launches
    return module


def right(a, b, c):
    return a @ b + c


def last_row_missing(a, b, c):
    return (a @ b + c) * (np.arange(len(a)) < len(a) - 1)[:, None]


def raises(a, b, c):
    raise RuntimeError("no luck")


def tf32(a, b, c):
    return (a.view(np.uint32) & 0xFFFFE000).view(np.float32) @ b + c


def test_the_lowest_estimate_wins_unless_pinned(install):
    install(plugin(right), "outside")
    problem = GemmSpec(4, 4, 4).random()
    assert (unigemm.plan(problem).backend, unigemm.plan(problem).kernel) == ("outside", "eager")
    assert unigemm.plan(problem, backend="reference").backend == "reference"
    assert unigemm.plan(problem, algo=unigemm.plan(problem, backend="reference").kernel).backend == "reference"
    assert [answer.backend for answer in unigemm.explain(problem).answers[:2]] == ["outside", "reference"]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("fault", [last_row_missing, raises, tf32])
def test_a_faulty_kernel_is_set_aside_with_one_warning(install, fault, in_place):
    install(plugin(fault), "outside")
    made = GemmSpec(100, 90, 2048, c="float32").random()
    problem = GemmProblem(made.a, made.b, c=made.c, out=made.c if in_place else None)
    plan = unigemm.plan(problem)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in (plan, plan, lambda: unigemm.run(problem)):
            want = expected(problem)
            assert_right(problem, call(), want)
    assert [(warning.category, warning.filename) for warning in caught] == [(KernelWarning, __file__)]
    assert plan.backend == unigemm.explain(problem).chosen.backend == "reference"


def test_a_chosen_kernel_that_fails_is_an_error_and_c_survives(install):
    install(plugin(last_row_missing), "outside")
    a, c = np.ones((4, 4)), np.full((4, 4), 7.0)
    for _ in range(2):
        with pytest.raises(VerificationError, match=r"outside's kernel eager failed.*d\[3, 0\] is 0, not 11"):
            unigemm.matmul(a, a, c=c, out=c, backend="outside")
    assert (c == 7).all()


def test_zeros_prove_nothing(install):
    install(plugin(last_row_missing), "outside")
    with pytest.warns(KernelWarning, match="a probe with exact sums"):
        unigemm.matmul(np.zeros((8, 8)), np.zeros((8, 8)))


def test_a_class_is_checked_once_unless_asked(install):
    faulty = []
    install(plugin(lambda a, b, c: a @ b + len(faulty)), "outside")
    unigemm.run(GemmSpec(20, 8, 8).random())
    faulty.append(True)
    same_class = GemmSpec(24, 8, 8).random()
    assert not unigemm.verify(same_class, unigemm.run(same_class))
    with pytest.warns(KernelWarning):
        assert_right(same_class, unigemm.run(same_class, verify=True))
    earlier = GemmSpec(20, 8, 8).random()
    assert_right(earlier, unigemm.run(earlier))


def test_running_out_of_memory_blames_no_kernel(install):
    def short_of_memory(a, b, c):
        raise MemoryError

    install(plugin(short_of_memory, workspace_bytes=1024), "outside")
    problem = GemmSpec(4, 4, 4).random()
    with pytest.warns(KernelWarning, match="another kernel serves"):
        assert_right(problem, unigemm.run(problem))
    assert unigemm.explain(problem).chosen.backend == "outside"
    with pytest.raises(unigemm.OutOfMemory):
        unigemm.run(problem, backend="outside")


def test_data_that_fails_every_kernel_spoils_no_later_problem(install):
    cancelling = np.float32([[12345679, -12345679]]), np.float32([[1234567.125], [1234567]])
    with pytest.warns(KernelWarning), pytest.raises(VerificationError, match="no kernel is left"):
        unigemm.matmul(*cancelling, tolerances="ck")
    assert unigemm.matmul(*map(np.ones_like, cancelling), tolerances="ck") == 2


def test_verify_false_never_checks(install):
    outside = plugin(last_row_missing)
    install(outside, "outside")
    assert unigemm.matmul(np.ones((2, 2)), np.ones((2, 2)), verify=False).tolist() == [[2, 2], [0, 0]]
    assert len(outside.launches) == 1


def test_a_plugin_that_cannot_load_or_offer_harms_no_other(install, monkeypatch):
    broken = importlib.metadata.EntryPoint("broken", "no_such_module", "unigemm")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [broken])
    with pytest.warns(KernelWarning, match="'broken' is passed over.*no_such_module"):
        plugins.registry().load_entry_points()
    clumsy = types.ModuleType("clumsy")
    clumsy.unigemm_offers = unigemm.hookimpl(lambda spec: 1 / 0)
    install(clumsy, "clumsy")
    problem = GemmSpec(3, 3, 3).random()
    with pytest.warns(KernelWarning, match="'clumsy' is passed over.*ZeroDivisionError"):
        assert_right(problem, unigemm.run(problem))
    assert "no_such_module" in str(unigemm.explain(problem))


def test_planning_writes_nothing_and_a_plan_takes_other_operands(place):
    problem, other, taller = (place.random(GemmSpec(m, 6, 4, bias="float32"), seed) for seed, m in enumerate((5, 5, 9)))
    out = place.array(np.full((5, 6), 7), "float32")
    plan = unigemm.plan(GemmProblem(problem.a, problem.b, bias=problem.bias, out=out))
    assert (unigemm.to_numpy(out) == 7).all()
    assert plan(a=other.a, b=other.b, bias=other.bias) is out
    assert_right(other, out)
    assert_right(problem, plan())
    allocating = unigemm.plan(problem)
    assert allocating() is not allocating()
    assert_right(taller, allocating(a=taller.a, b=taller.b, bias=taller.bias))
    quantized = unigemm.quantize(other.a, "int8", block=(1, -1))
    assert_right(GemmProblem(quantized, problem.b, bias=problem.bias), allocating(a=quantized))


def test_a_problem_is_immutable_and_its_copies_own_their_arrays():
    problem = GemmSpec(3, 4, 5, a="float16", b="int4", b_block=(2, 1)).random()
    with pytest.raises(AttributeError):
        problem.alpha = 2
    want, copies = unigemm.run(problem), [copy.deepcopy(problem), pickle.loads(pickle.dumps(problem))]
    problem.a[:] = 0
    for other in copies:
        np.testing.assert_array_equal(unigemm.run(other), want)


def test_threads_match_serial_results(place):
    specs = [GemmSpec(8 + m % 3, 32, 64, a="float16", bias="float16") for m in range(32)]
    problems = [place.random(spec, seed) for seed, spec in enumerate(specs)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(unigemm.run, problems * 8))
    for problem, result in zip(problems * 8, results, strict=True):
        assert_right(problem, result)


def test_the_cache_is_bounded():
    cache = BoundedCache(2)
    assert [cache.add(key, key.upper()) for key in "abc"] == ["A", "B", "C"]
    assert list(cache) == ["b", "c"]


def offering(answer):
    module = types.ModuleType("outside")
    module.unigemm_offers = unigemm.hookimpl(lambda spec: answer(spec))
    return module


def test_a_kernel_that_writes_nothing_is_caught_where_out_holds_the_right_result(install):
    problem = GemmSpec(300, 200, 50).random()
    out = unigemm.run(problem)
    install(offering(lambda spec: [Offer("idle", 0.0, lambda: lambda pointers, stream: None)]), "outside")
    with pytest.raises(VerificationError, match="nan"):
        unigemm.run(problem.replace(out=out), backend="outside")


def test_a_small_result_is_checked_whole(install):
    install(plugin(lambda a, b, c: a @ b + (np.arange(40) == 7)[:, None]), "outside")
    with pytest.raises(VerificationError, match="40 of 1,600"):
        unigemm.run(GemmSpec(40, 40, 40).random(), backend="outside")


@pytest.mark.parametrize("error", [unigemm.Unsupported, unigemm.InvalidProblem, MemoryError, KeyboardInterrupt])
def test_c_survives_whatever_a_kernel_raises(install, error):
    def spoil(a, b, c):
        c[...] = 7
        raise error("no")

    install(plugin(spoil), "outside")
    made = GemmSpec(20, 30, 40, c="float32").random()
    problem, want, before = made.replace(out=made.c), expected(made), made.c.copy()
    if error is KeyboardInterrupt:
        with pytest.raises(error):
            unigemm.run(problem)
        np.testing.assert_array_equal(made.c, before)
    else:
        with pytest.warns(KernelWarning):
            assert_right(problem, unigemm.run(problem), want)


def test_many_faulty_kernels_give_one_warning(install):
    install(offering(lambda spec: (Offer(f"k{i}", 0.0, lambda: 1 / 0) for i in range(5))), "outside")
    with pytest.warns(KernelWarning, match="(?s)k0.*k4") as caught:
        unigemm.run(GemmSpec(4, 4, 4).random())
    assert len(caught) == 1


@pytest.mark.parametrize("answer", [5, ["kernel"], [Offer("k", None, print)], [Offer("k", float("nan"), print)]])
def test_a_malformed_answer_harms_no_other_backend(install, answer):
    install(offering(lambda spec: answer), "outside")
    problem = GemmSpec(4, 4, 4).random()
    with pytest.warns(KernelWarning, match="passed over"):
        assert_right(problem, unigemm.run(problem))


def test_a_lasting_shortage_warns_once_and_is_tried_ever_less_often(install, monkeypatch):
    def short_of_memory(a, b, c):
        raise MemoryError

    install(outside := plugin(short_of_memory, workspace_bytes=1024), "outside")
    problem, now = GemmSpec(4, 4, 4).random(), 0
    monkeypatch.setattr(dispatch, "time", types.SimpleNamespace(monotonic=lambda: now))
    with pytest.warns(KernelWarning, match="until there is room"):
        unigemm.run(problem)
    for now in np.arange(0, 4, 0.25):  # noqa: B007 (the clock reads it)
        assert_right(problem, unigemm.run(problem))
        assert_right(problem, unigemm.run(problem, verify=False))
        assert unigemm.plan(problem).backend == "reference"
    assert len(outside.launches) == 4  # at first, at the next call, and after 1 and 3 seconds


@pytest.mark.parametrize("workspace_bytes", [0, 1024])
def test_a_kernel_that_lacked_memory_once_serves_again(install, workspace_bytes):
    shortages = [MemoryError()]

    def hungry(a, b, c):
        if shortages:
            raise shortages.pop()
        return a @ b

    install(plugin(hungry, workspace_bytes), "outside")
    problem = GemmSpec(4, 4, 4).random()
    with pytest.warns(KernelWarning, match="another kernel serves"):
        assert_right(problem, unigemm.run(problem))
    assert_right(problem, unigemm.run(problem))
    assert unigemm.plan(problem).backend == "outside"
