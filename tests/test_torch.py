"""unigemm.torch, against torch's own arithmetic and gradients."""

import copy
import importlib
import io
import json
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from places import TorchPlace

import unigemm

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.relu(),
    "silu": lambda x: x * x.sigmoid(),
    "gelu_tanh": lambda x: 0.5 * x * (1 + (0.7978845608028654 * (x + 0.044715 * x**3)).tanh()),
}
SHAPES = [
    *[((3, 4), (4, 5)), ((2, 3, 4), (4, 5)), ((3, 4), (2, 4, 5)), ((2, 1, 3, 4), (6, 4, 5))],
    *[((4,), (4, 5)), ((4,), (2, 4, 5)), ((2, 3, 4), (4,)), ((4,), (4,)), ((0, 4), (4, 5))],
]
SCHEMES = [
    {},
    {"dtype": "uint4", "block": (32, 1), "symmetric": False},
    {"dtype": "float4_e2m1fn", "block": (16, 1)},
    {"dtype": "int8", "activations": "int8"},
    {"dtype": "float8_e4m3fn", "block": (-1, -1)},
    {"activations": "float8_e4m3fn"},
]


@pytest.fixture
def torch(place):
    """torch, with the place's device as its default. It is imported here, since the CuPy tests must not see it."""
    if not isinstance(place, TorchPlace):
        pytest.skip("these are torch's tests")
    importlib.import_module("unigemm.torch")
    place.torch.manual_seed(0)
    place.torch.set_default_device(place.device.replace("hip", "cuda"))
    yield place.torch
    place.torch.set_default_device(None)


def network(torch, **scheme):
    model = torch.nn.Sequential(torch.nn.Linear(129, 64), torch.nn.ReLU(), torch.nn.Linear(64, 9, bias=False))
    assert unigemm.torch.quantize_(model, **scheme) == ["0", "2"]
    return model


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_products_and_their_gradients_match_torch(torch, left, right, activation):
    shapes = [left, right, right[-1:]][: 2 + (len(right) > 1)]
    a, b, *bias = leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    got = unigemm.torch.matmul(a, b, bias=bias[0] if bias else None, alpha=0.5, activation=activation)
    want = ACTIVATIONS[activation](0.5 * a @ b + sum(bias))
    torch.testing.assert_close(got, want)
    gradient = torch.randn_like(want)
    torch.testing.assert_close(torch.autograd.grad(got, leaves, gradient), torch.autograd.grad(want, leaves, gradient))


@pytest.mark.parametrize(("left", "right"), [SHAPES[1], SHAPES[3], SHAPES[7]])
def test_the_dense_operator_passes_opcheck(torch, left, right):
    a, b = (torch.randn(shape, requires_grad=True) for shape in (left, right))
    results = torch.library.opcheck(torch.ops.unigemm.matmul, (a, b, None, 2.0, "silu", None, "full"))
    assert set(results.values()) == {"SUCCESS"}


def by_group(torch, a, b, bias, ends, activation=None):
    rows = map(slice, [0, *ends], ends)
    parts = [ACTIVATIONS[activation](a[own] @ b[i] + bias.expand(len(b), -1)[i]) for i, own in enumerate(rows)]
    return torch.cat([*parts, torch.zeros_like(a[ends[-1] :, :1]).expand(-1, b.shape[-1])])


@pytest.mark.parametrize("bias_shape", [(5,), (3, 5)])
def test_grouped_products_and_their_gradients_match_torch(torch, bias_shape):
    shapes, ends = [(9, 4), (3, 4, 5), bias_shape], [2, 2, 8]
    a, b, bias = leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    offsets, gradient = torch.tensor(ends, dtype=torch.int32), torch.randn(9, 5, dtype=torch.float64)
    got = unigemm.torch.matmul(a, b, bias=bias, activation="silu", offsets=offsets)
    want = by_group(torch, a, b, bias, ends, "silu")
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, leaves, gradient), torch.autograd.grad(want, leaves, gradient))
    results = torch.library.opcheck(torch.ops.unigemm.matmul, (a, b, bias, 1.0, "silu", None, "full", offsets))
    assert set(results.values()) == {"SUCCESS"}


def test_a_compiled_grouped_product_learns_from_any_number_of_rows(torch):
    b, bias = (torch.randn(shape, requires_grad=True) for shape in [(2, 4, 3), (2, 3)])
    compiled = torch.compile(unigemm.torch.matmul, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in range(5, 15):
        compiled(torch.randn(rows, 4), b, bias=bias, offsets=torch.tensor([2, rows])).sum().backward()
    assert bias.grad[:, 0].tolist() == [20, 75]


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_a_layer_of_experts(torch, dtype):
    def experts():
        weight = unigemm.quantize(torch.randn(3, 8, 65).mT, dtype, block=(32, 1))
        return unigemm.torch.Linear(weight, torch.nn.Parameter(torch.randn(3, 8)))

    layer, loaded, x, ends = experts(), experts(), torch.randn(9, 65, requires_grad=True), [2, 2, 8]
    offsets, leaves = torch.tensor(ends), (x, layer.bias)
    got, want = layer(x, offsets), by_group(torch, x, layer.weight.dequantize(), layer.bias, ends)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got.sum(), leaves), torch.autograd.grad(want.sum(), leaves))
    loaded.load_state_dict(layer.state_dict())
    with torch.no_grad():
        assert torch.equal(torch.compile(loaded, fullgraph=True)(x, offsets), got)
        with pytest.raises(unigemm.InvalidProblem, match="pass offsets"):
            layer(x)


def test_traced_results_have_the_dtype_of_real_ones(torch):
    for dtype, result in [(torch.int8, torch.int32), (torch.bfloat16, torch.bfloat16)]:
        real, traced = (torch.ones(2, 2, dtype=dtype, device=device) for device in (None, "meta"))
        assert unigemm.torch.matmul(real, real).dtype == unigemm.torch.matmul(traced, traced).dtype == result


@pytest.mark.parametrize("scheme", SCHEMES[::3], ids=str)
def test_the_quantized_operator_passes_opcheck(torch, scheme):
    layer = network(torch, **scheme)[0]
    x = torch.randn(2, 3, 129, requires_grad=True)
    arguments = x, layer.bias, layer.codes, layer.scales, layer.zeros, layer._layout, layer.activations
    assert set(torch.library.opcheck(torch.ops.unigemm.quantized_linear, arguments).values()) == {"SUCCESS"}
    with pytest.raises(unigemm.InvalidProblem, match="those of one Linear"):
        torch.ops.unigemm.quantized_linear(*arguments[:2], layer.codes[:1], *arguments[3:])


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_layer_computes_with_its_dequantized_weights(torch, scheme):
    layer, x = network(torch, **scheme)[0], torch.randn(6, 129, requires_grad=True)
    want = x @ layer.weight.dequantize() + layer.bias
    gradients = torch.autograd.grad(want.sum(), (x, layer.bias))
    if layer.activations:
        rounded = unigemm.quantize(x.detach(), layer.activations, block=(1, -1)).dequantize()
        want = rounded @ layer.weight.dequantize() + layer.bias
    # fp8 matrix units keep 14 bits of a sum.
    tolerance = {"rtol": 0, "atol": 2e-3} if layer.activations == "float8_e4m3fn" and x.is_cuda else {}
    torch.testing.assert_close(layer(x), want, **tolerance)
    torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), (x, layer.bias)), gradients)
    with torch.no_grad():
        torch.testing.assert_close(layer(x.view(2, 3, 129)), want.view(2, 3, 64), **tolerance)
        assert (layer(x[0]).shape, layer(x[:0]).shape) == ((64,), (0, 64))


def test_a_model_compiles_whole_and_sees_weights_that_are_loaded_later(torch):
    model, other = network(torch), network(torch, dtype="uint4", block=(32, 1), symmetric=False)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for rows in (3, 17):
            x = torch.randn(rows, 129)
            assert torch.equal(compiled(x), model(x))
        model.load_state_dict(other.state_dict())
        assert torch.equal(compiled(x), other(x))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_model_survives_saving_copying_and_moving(torch, scheme):
    from safetensors.torch import load, save

    model, loaded, x, file = network(torch, **scheme), network(torch), torch.randn(5, 129), io.BytesIO()
    loaded.load_state_dict(load(save(model.state_dict())))
    torch.save(model, file)
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (loaded, unpickled, copy.deepcopy(model), copy.deepcopy(model).cpu().to(x.device).double().float()):
        assert torch.equal(twin(x), model(x))
    assert model.half()(x.half()).dtype == torch.float16
    assert torch.equal(model[0].weight.dequantize(), loaded[0].weight.dequantize())


def test_format_1_stays_readable(torch):
    about = {"unigemm_linear": 1, "dtype": "int4", "shape": [3, 2], "block": [2, 1], "factor": 0.5}
    about |= {"scale": True, "zero": False, "activations": None}
    state = {
        "weight_format": torch.tensor([*json.dumps(about).encode()], dtype=torch.uint8),
        "weight_codes": torch.tensor([[0x21, 0x03], [0x8F, 0x07]], dtype=torch.uint8),
        "weight_scale": torch.tensor([[2.0, 4.0], [6.0, 8.0]]),
    }
    layer = unigemm.torch.Linear(unigemm.quantize(torch.ones(3, 2), "int8"))
    layer.load_state_dict(state)
    assert layer(torch.eye(3)).tolist() == [[1, -2], [2, -16], [9, 28]]
    assert {name: x.tolist() for name, x in layer.state_dict().items()} == {n: x.tolist() for n, x in state.items()}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("0.weight_scale"), "weight_scale"),
        (lambda state: state.pop("0.weight_zero"), "weight_zero"),
        (lambda state: state.pop("0.weight_format"), "weight_format"),
        (lambda state: state.update({"0.weight_codes": state["0.weight_codes"][1:]}), "weight_codes must be"),
        (lambda state: state.update({f"0{n[1:]}": x for n, x in state.items() if n[0] == "2"}), "the layer's are"),
    ],
)
def test_damaged_weights_are_refused_and_the_old_ones_stay(torch, damage, message):
    model, state = network(torch), network(torch, dtype="uint4", symmetric=False).state_dict()
    before = model[0].weight
    damage(state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state)
    assert model[0].weight is before


def test_tied_layers_are_left_unless_chosen_and_a_reused_one_stays_one(torch):
    reused = torch.nn.Linear(8, 8)
    model = torch.nn.Sequential(torch.nn.Embedding(5, 8), reused, reused, torch.nn.Linear(8, 5))
    model[3].weight = model[0].weight
    with pytest.raises(unigemm.InvalidProblem, match="activations"):
        unigemm.torch.quantize_(model, activations="int4")
    assert model[1] is reused
    assert unigemm.torch.quantize_(model) == ["1", "2"]
    assert model[1] is model[2]
    assert unigemm.torch.quantize_(model, only=lambda name, layer: True) == ["3"]
    with pytest.raises(unigemm.InvalidProblem, match="holds no"):
        unigemm.torch.quantize_(model)


def test_torchs_own_encoder_runs_quantized(torch):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).eval()
    plain, x = copy.deepcopy(model), torch.randn(2, 3, 16)
    with torch.no_grad():
        for name in unigemm.torch.quantize_(model):
            plain.get_submodule(name).weight.copy_(model.get_submodule(name).weight.dequantize().T)
        torch.testing.assert_close(model(x, src_key_padding_mask=torch.zeros(2, 3, dtype=torch.bool)), plain(x))


@pytest.mark.parametrize("shape", [(129,), (3, 129), (2, 3, 129)])
def test_a_result_may_be_changed_in_place(torch, shape):
    model, x = network(torch), torch.randn(shape, requires_grad=True)
    (want,) = torch.autograd.grad(model(x).sum(), x)
    model[1].inplace = True
    assert torch.equal(torch.autograd.grad(model(x).sum(), x)[0], want)


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
def test_weights_from_another_library_make_a_layer(torch, dtype):
    weight = unigemm.quantize(np.random.default_rng(0).standard_normal((64, 5), "float32"), dtype, block=(32, 1))
    x = torch.eye(64)
    np.testing.assert_array_equal(unigemm.torch.Linear(weight).to(x.device)(x).cpu(), weight.dequantize())


def test_moving_memory_to_another_process_leaves_the_weights_whole(torch):
    model, x = network(torch).cpu().requires_grad_(False), torch.randn(3, 129).cpu()
    want, codes = model(x), model[0].state_dict()["weight_codes"]
    weight, pointer = model[0].weight, model[0].codes.data_ptr()
    ForkingPickler.dumps(weight)
    assert model[0].codes.data_ptr() == pointer
    model[0].codes.share_memory_()
    assert model[0].weight._stored.pointers[0] == model[0].codes.data_ptr()
    assert torch.equal(model(x), want)
    assert torch.equal(model[0].state_dict()["weight_codes"], codes)


def test_swapped_buffers_and_tracers_are_obeyed_without_gradients(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    model, other, x = network(torch), network(torch), torch.randn(3, 129)
    with torch.no_grad():
        tensors = dict(other.named_parameters()) | dict(other.named_buffers())
        assert torch.equal(torch.func.functional_call(model, tensors, x), other(x))
        assert torch.equal(make_fx(model)(x)(2 * x), model(2 * x))


def test_forward_mode_is_refused_and_autocast_is_followed(torch):
    x = torch.randn(3, 129)
    for function in (network(torch), lambda x: unigemm.torch.matmul(x, x.T)):
        with pytest.raises(unigemm.Unsupported, match="forward-mode"):
            torch.func.jvp(function, (x,), (x,))
        with torch.autocast(x.device.type, torch.bfloat16):
            assert function(x).dtype == torch.bfloat16


def test_a_layer_with_hooks_is_refused(torch):
    model = torch.nn.Sequential(torch.nn.utils.spectral_norm(torch.nn.Linear(8, 8)))
    with pytest.raises(unigemm.InvalidProblem, match="0 has hooks"):
        unigemm.torch.quantize_(model)
