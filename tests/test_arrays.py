"""The array adapters, and copies between devices."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from oracle import assert_right, host
from random_specs import random_spec

import unigemm
from unigemm import GemmProblem, GemmSpec, InvalidProblem
from unigemm.arrays import describe
from unigemm.device import HOST
from unigemm.dtypes import DTYPES
from unigemm.host_memory import download

X = np.arange(12, dtype=np.float32).reshape(3, 4)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    __dlpack__ = None


def test_importing_and_running_on_the_cpu_load_no_gpu_library():
    code = (
        "import sys, numpy, unigemm; unigemm.matmul(numpy.ones((2, 2)), numpy.ones((2, 2)));"
        "print({'torch', 'cupy', 'cuda', 'hip', 'triton', 'nvmath', 'typer', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_swapped_unaligned_and_record_arrays():
    records = np.zeros((3, 4), [("tag", "i1"), ("value", "f4")])
    shifted = np.ndarray((3, 4), np.float32, bytearray(49), 1)
    for array in (X.astype(">f4"), records["value"], shifted):
        plan = unigemm.plan(GemmProblem(array, X.T))
        for factor in (1, 2):
            array[...] = factor * X
            np.testing.assert_array_equal(plan(), factor * X @ X.T)
    with pytest.raises(InvalidProblem, match="out has strides"):
        GemmProblem(X, np.eye(4, dtype=np.float32), out=records["value"])


def test_a_tensor_whose_memory_was_replaced_is_read_again():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(2, 2), torch.ones(2, 2)
    plan = unigemm.plan(GemmProblem(a, b))
    assert plan().tolist() == [[2, 2], [2, 2]]
    a.data = torch.full((1, 2), 3.0)
    assert plan().tolist() == [[6, 6]]
    square = torch.tensor([[1.0, 2], [3, 4]])
    plan = unigemm.plan(GemmProblem(square, torch.eye(2)))
    plan()
    assert (square.t_().tolist(), square.tolist()) == (plan().tolist(), [[1, 3], [2, 4]])
    assert square.resize_(1, 2).shape == plan().shape


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_a_tensor_that_changed_at_the_same_address_is_read_again(mode):
    """A round trip such as `model.float().bfloat16()` gets its old memory back from torch's allocator."""
    torch = pytest.importorskip("torch")
    a, b = torch.ones(2, 2, dtype=torch.float16), torch.tensor([[1, 2], [3, 4]], dtype=torch.float16)
    plan = unigemm.plan(GemmProblem(a, b))
    with getattr(torch, mode)():
        assert plan().tolist() == [[4, 6], [4, 6]]
    for tensor in a, b:
        tensor.data = tensor.view(torch.bfloat16).copy_(tensor.bfloat16())
    with getattr(torch, mode)():
        assert (plan().dtype, plan().tolist()) == (torch.bfloat16, [[4, 6], [4, 6]])


def test_gradients_are_not_lost_after_calls_in_other_modes():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(3, 5), torch.ones(5, 7)
    plan = unigemm.plan(GemmProblem(a, b))
    a.requires_grad_()
    for mode in [torch.no_grad, torch.inference_mode] * 8:
        with mode():
            assert plan()[0, 0] == 5
        with pytest.raises(InvalidProblem, match="a requires gradients"):
            plan()


def test_a_numpy_array_that_was_changed_in_place_is_read_again():
    a, out = np.ones((2, 2)), np.zeros((2, 2))
    plan = unigemm.plan(GemmProblem(a, a, out=out))
    out.flags.writeable = False
    with pytest.raises(InvalidProblem, match="out is read-only"):
        plan()


def test_a_tensor_whose_storage_was_freed_is_refused():
    torch = pytest.importorskip("torch")
    flat = torch.ones(64)
    view = flat[32:36].view(2, 2)
    plan = unigemm.plan(GemmProblem(view, view))
    flat.untyped_storage().resize_(0)
    for call in (plan, lambda: unigemm.matmul(view, view)):
        with pytest.raises(InvalidProblem, match="a is a Tensor without its memory"):
            call()


def test_autograd_learns_of_a_write_and_tangents_are_not_lost():
    torch = pytest.importorskip("torch")
    ones, out = torch.ones(2, 2), torch.ones(2, 2)
    loss = (torch.ones(2, 2, requires_grad=True) * out).sum()
    unigemm.matmul(ones, ones, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    unigemm.matmul(ones, ones)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(InvalidProblem, match="a requires gradients"):
        unigemm.matmul(torch.autograd.forward_ad.make_dual(ones, ones), ones)
    with pytest.raises(InvalidProblem, match="without its memory"):
        torch.vmap(lambda x: unigemm.matmul(x, ones))(torch.ones(3, 2, 2))


def test_zeros_beside_a_reversed_array_can_be_probed():
    torch = pytest.importorskip("torch")
    assert not unigemm.matmul(torch.zeros(2, 3), X[::-1]).any()


def test_the_first_check_takes_no_memory_for_gaps():
    wide = np.zeros((3, 1 << 24), np.float32)
    tracemalloc.start()
    unigemm.matmul(wide[:, :4], X.T)
    unigemm.matmul(X, X.T, c=wide[:, :3], out=wide[:, :3])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(wide[:, :3], X @ X.T)
    assert peak < 1 << 22


def test_tensors_without_plain_memory_are_refused():
    torch = pytest.importorskip("torch")
    for tensor in (torch.eye(2).to_sparse(), torch.eye(2, device="meta"), torch._neg_view(torch.eye(2))):
        with pytest.raises(InvalidProblem, match="a is a"):
            GemmProblem(tensor, torch.eye(2))


def test_any_dlpack_producer_is_an_operand(place):
    out = place.array(np.zeros((3, 3)), "float32")
    unigemm.matmul(OnlyDlpack(place.array(X)), OnlyDlpack(place.array(X).T), out=out)
    np.testing.assert_array_equal(host(out), X @ X.T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_jax_in_gives_jax_out(dtype, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(X, dtype)
    result = unigemm.matmul(x, x.T, out_dtype=jax.numpy.bfloat16)
    assert (type(result), result.device, result.dtype) == (type(x), x.device, "bfloat16")
    np.testing.assert_array_equal(np.asarray(result), (X @ X.T).astype("bfloat16"))
    quantized = unigemm.quantize(x.astype("float32"), "int8", scale=1)
    assert type(unigemm.matmul(quantized, unigemm.quantize(x.T.astype("float32"), "int4"))) is type(x)
    with pytest.raises(InvalidProblem, match="out is read-only"):
        GemmProblem(x, x.T, out=result)
    with pytest.raises(InvalidProblem, match="jax_enable_x64"):
        unigemm.matmul(x, x.T, out_dtype="float64")
    problem = GemmProblem(x, x.T)
    x.delete()
    with pytest.raises(InvalidProblem, match="a cannot be shared"):
        unigemm.run(problem)


@pytest.mark.parametrize("seed", range(60))
def test_download_reads_any_layout(seed):
    spec = random_spec(seed)
    array = GemmSpec(spec.m, spec.n, spec.k, batch=spec.batch_shape, a=spec.a).random().a
    pointer, layout, _, _ = describe(array, "a", DTYPES)
    np.testing.assert_array_equal(host(download(pointer, layout, HOST, 0)), host(array))


def test_download_skips_wide_gaps():
    array = np.arange(1 << 22, dtype=np.float32).reshape(4, 4, -1)[:, :, :2]
    pointer, layout, _, _ = describe(array, "a", DTYPES)
    tracemalloc.start()
    copy = download(pointer, layout, HOST, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(copy, array)
    assert peak < 1 << 16


def test_the_reference_backend_converts_in_blocks():
    problem = GemmSpec(4, 8192, 8192, a="bfloat16", b="int4", b_block=(128, 1)).random()
    tracemalloc.start()
    unigemm.run(problem)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < problem.b.nbytes / 2


def test_a_problem_moves_with_its_layout(place):
    made = GemmSpec(5, 6, 64, a="float8_e4m3fn", a_block=(1, -1), b="uint4", b_zero="int8", c="bfloat16").random()
    moved = GemmProblem(made.a, made.b, c=made.c, out=made.c, out_scale=2).to(place.device)
    assert (moved.device, moved.out is moved.c, moved.out_scale) == (place.device, True, 2)
    dense = place.random(GemmSpec(5, 6, 7))
    home = dense.to("cpu")
    assert home.spec == dense.spec
    assert_right(dense, unigemm.run(home))
