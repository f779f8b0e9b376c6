"""load_weights, on files that hold what each format's own package writes."""

import json
import subprocess
import sys
import tracemalloc

import maker_vectors as made
import numpy as np
import pytest
from maker_vectors import ACT_ORDER, ASYMMETRIC, CODES, GROUPS, SCALES
from oracle import host
from safetensors.numpy import save_file

import unigemm
from unigemm import InvalidProblem, Unsupported, load_weights

pytestmark = pytest.mark.filterwarnings("ignore:zero holds a nibble of 15")

HALVES, SIGNED = SCALES.astype("float16"), CODES - 8
FP8 = SIGNED.T.astype("float8_e4m3fn")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False}
GPTQ_TENSORS = {"qweight": made.GPTQ_WORDS, "qzeros": made.GPTQ_V1_ZEROS, "scales": HALVES, "g_idx": GROUPS}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM", "zero_point": True}
AWQ_TENSORS = {"qweight": made.AWQ_WORDS, "qzeros": made.AWQ_ZEROS, "scales": HALVES}
PACKED = {"weight_packed": made.COMPRESSED_WORDS, "weight_scale": HALVES.T, "weight_shape": np.array([8, 32])}
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}
QUARK_INT4_FP8 = [QUARK_FP8, {"dtype": "int4", "qscheme": "per_channel", "ch_axis": 0}]
QUARK_GROUPS = {"qscheme": "per_group", "ch_axis": -1, "group_size": 16}
QUARK_SCALES = {"weight_scale": np.float32(3), "weight_scale_2": HALVES[0], "weight_zero_point_2": np.int32([0])}


def compressed(format, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16, "actorder": None} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "sparsity_config": {}}


def quark(weight, pack_method="reorder"):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, "export": {"pack_method": pack_method}}


# The config, the layer's tensors, and its [k, n] weights.
CASES = {
    "gptq": (GPTQ, GPTQ_TENSORS, ASYMMETRIC),
    "gptq_v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, GPTQ_TENSORS | {"qzeros": made.GPTQ_V2_ZEROS}, ASYMMETRIC),
    "gptq act-order": (GPTQ | {"desc_act": True}, GPTQ_TENSORS | {"g_idx": made.SCATTERED_GROUPS}, ACT_ORDER),
    "gptq dynamic": (
        GPTQ | {"bits": 8, "group_size": 64, "dynamic": {"-:head": {}, "+:.*layer": {"bits": 4, "group_size": 16}}},
        GPTQ_TENSORS,
        ASYMMETRIC,
    ),
    "awq": (AWQ, AWQ_TENSORS, ASYMMETRIC),
    "int4": (compressed("pack-quantized"), PACKED, SIGNED * SCALES[GROUPS]),
    "int4 ragged": (
        compressed("pack-quantized"),
        PACKED | {"weight_shape": np.array([8, 27])},
        (SIGNED * SCALES[GROUPS])[:27],
    ),
    "int4 asymmetric": (
        compressed("pack-quantized", symmetric=False),
        PACKED | {"weight_zero_point": made.COMPRESSED_ZEROS},
        ASYMMETRIC,
    ),
    "int4 act-order": (
        compressed("pack-quantized", symmetric=False, actorder="group"),
        PACKED | {"weight_zero_point": made.COMPRESSED_ZEROS, "weight_g_idx": made.SCATTERED_GROUPS},
        ACT_ORDER,
    ),
    "w4a8": (
        compressed("naive-quantized"),
        {"weight": SIGNED.T.astype("int8"), "weight_scale": HALVES.T},
        SIGNED * SCALES[GROUPS],
    ),
    "fp8 by channel": (
        compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
        {"weight": FP8, "weight_scale": SCALES[:1].T.astype("bfloat16"), "input_scale": np.float32([2])},
        SIGNED * SCALES[0],
    ),
    "mxfp8": (
        compressed("mxfp8-quantized", num_bits=8, type="float", group_size=32),
        {"weight": FP8, "weight_scale": made.MXFP4_SCALES},
        SIGNED * 2.0 ** (made.n - 3),
    ),
    "mxfp4": (
        compressed("mxfp4-pack-quantized", type="float", group_size=32),
        {"weight_packed": made.FP4_BYTES, "weight_scale": made.MXFP4_SCALES},
        made.MXFP4,
    ),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group"),
        {"weight_packed": made.FP4_BYTES, "weight_scale": made.NVFP4_SCALES, "weight_global_scale": np.float32([4])},
        made.NVFP4,
    ),
    "modelopt nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"weight": made.FP4_BYTES, "weight_scale": made.NVFP4_SCALES, "weight_scale_2": np.float32(0.25)},
        made.NVFP4,
    ),
    "modelopt fp8": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        {"weight": FP8, "weight_scale": np.float32(3)},
        SIGNED * 3,
    ),
    "fp8 blocks": (
        {"quant_method": "fp8", "weight_block_size": [4, 20]},
        {"weight": FP8, "weight_scale_inv": np.float32([[1, 2], [3, 4]])},
        SIGNED * (1 + made.k // 20 + made.n // 4 * 2),
    ),
    "quark": (quark(QUARK_INT4_FP8), {"weight": made.QUARK_COLUMN_WORDS} | QUARK_SCALES, SIGNED * SCALES[0] * 3),
    "quark order": (
        quark(QUARK_INT4_FP8, "order"),
        {"weight": made.QUARK_LINEAR_WORDS} | QUARK_SCALES,
        SIGNED * SCALES[0] * 3,
    ),
    "quark groups": (
        quark(QUARK_FP8) | {"layer_quant_config": {"*layer": {"weight": QUARK_GROUPS | {"dtype": "int4"}}}},
        {"weight": made.QUARK_GROUP_WORDS, "weight_scale": HALVES, "weight_zero_point": made.QUARK_GROUP_ZEROS},
        ASYMMETRIC,
    ),
    "quark uint4": (
        quark(QUARK_GROUPS | {"dtype": "uint4"}),
        {"weight": made.AWQ_WORDS, "weight_scale": HALVES, "weight_zero_point": made.AWQ_ZEROS},
        ASYMMETRIC,
    ),
}


def save(path, tensors):
    save_file({name: np.asarray(array, order="C") for name, array in tensors.items() if array is not None}, path)


def write(folder, config, tensors, layer="model.layer"):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    save(folder / "model.safetensors", {f"{layer}.{part}": array for part, array in tensors.items()})
    return folder


def values(source):
    return load_weights(source)["model.layer"].dequantize()


@pytest.mark.parametrize("name", CASES)
def test_layer(tmp_path, name):
    config, tensors, wanted = CASES[name]
    weights = load_weights(write(tmp_path, config, tensors))
    assert list(weights) == ["model.layer"]
    np.testing.assert_array_equal(weights["model.layer"].dequantize(), wanted)


@pytest.mark.parametrize("name", CASES)
def test_numbered_experts_stack(place, tmp_path, name):
    config, tensors, wanted = CASES[name]
    scales = [part for part in tensors if "scale" in part and "input" not in part]
    doubled = min(scales, key=lambda part: tensors[part].size)  # the global one, if there is one
    twice = tensors[doubled] + 1 if tensors[doubled].dtype == np.uint8 else tensors[doubled] * 2
    second = tensors | {doubled: np.asarray(twice, tensors[doubled].dtype)}
    parts = {f"{i}.layer.{part}": x for i, expert in enumerate([tensors, second]) for part, x in expert.items()}
    weights = load_weights(write(tmp_path, config, parts, "model"), place.device)
    experts, each = weights.experts("model.*.layer"), [host(weights[name].dequantize()) for name in weights]
    assert not np.array_equal(*each)
    np.testing.assert_array_equal(host(experts.dequantize()), [wanted, each[1]])


def test_plain_experts_stack_in_the_order_of_their_numbers(tmp_path):
    tensors = {f"experts.{i}.up.weight": np.full((2, 3), i, "float16") for i in range(12)}
    save(tmp_path / "model.safetensors", tensors)
    experts = load_weights(tmp_path).experts("experts.*.up")
    assert (experts.shape, experts[:, 0, 0].tolist()) == ((12, 3, 2), list(range(12)))
    (tmp_path / "config.json").write_text('{"num_experts": 13}')
    with pytest.raises(InvalidProblem, match=r"no layer 'experts\.12\.up'"):
        load_weights(tmp_path).experts("experts.*.up")
    (tmp_path / "config.json").unlink()
    save(tmp_path / "model.safetensors", tensors | {"experts.4.up.weight": np.ones((2, 4), "float16")})
    with pytest.raises(InvalidProblem, match=r"experts\.4\.up of .* is plain float16 \(2, 4\)"):
        load_weights(tmp_path).experts("experts.*.up")
    save(tmp_path / "model.safetensors", tensors | {"model.blocks": np.ones(3), "experts.4.up.weight": None})
    for pattern, message in ("experts.*.up", "no layer 'experts.4.up'"), ("e.*.up", "no layer"), ("up", "one \\*"):
        with pytest.raises(InvalidProblem, match=message):
            load_weights(tmp_path).experts(pattern)


def test_gpt_oss_experts(tmp_path):
    blocks, scales = np.zeros((2, 3, 2, 16), "uint8"), np.full((2, 3, 2), 127, "uint8")
    blocks[1, 2, 1, :2], scales[1, 2, 1] = [0xA1, 0x07], 129
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales, "down_proj_bias": np.zeros((2, 3), "float16")}
    weights = load_weights(write(tmp_path, {"quant_method": "mxfp4"}, tensors, "mlp.experts"))
    wanted = np.zeros((2, 64, 3))
    wanted[1, 32:35, 2] = 2, -4, 24
    assert list(weights) == ["mlp.experts.down_proj"]
    np.testing.assert_array_equal(weights["mlp.experts.down_proj"].dequantize(), wanted)
    write(tmp_path, {"quant_method": "mxfp4"}, tensors | {"down_proj_scales": scales[..., :1]}, "mlp.experts")
    with pytest.raises(InvalidProblem, match="not 16 bytes for each"):
        load_weights(tmp_path)["mlp.experts.down_proj"]
    with pytest.raises(InvalidProblem, match="calls for blocks"):
        load_weights(write(tmp_path, {"quant_method": "mxfp4"}, tensors | {"down_proj_blocks": None}, "mlp.experts"))


@pytest.mark.parametrize("name", ["gptq", "quark", "fp8 by channel"])
def test_product_with_any_librarys_activations(place, tmp_path, name):
    config, tensors, wanted = CASES[name]
    weights = load_weights(write(tmp_path, config, tensors | {"bias": HALVES[0]}), place.device)
    a, bias = np.random.default_rng(0).integers(-2, 3, (3, 32)), weights.tensor("model.layer.bias")
    result = unigemm.matmul(place.array(a, "float16"), weights["model.layer"], bias=bias, out_dtype="float32")
    assert isinstance(result, place.array_type)
    np.testing.assert_array_equal(host(result), a @ wanted + SCALES[0])


@pytest.mark.parametrize("name", ["gptq act-order", "int4 act-order", "gptq", "awq"])
def test_sorted_rows_have_whole_groups(tmp_path, name):
    config, tensors, wanted = CASES[name]
    operand, columns = load_weights(write(tmp_path, config, tensors)).sorted_rows("model.layer")
    assert (operand.block, columns is None) == ((16, 1), "act-order" not in name)
    a = np.eye(32)
    np.testing.assert_array_equal(unigemm.matmul(a if columns is None else a[:, columns], operand), wanted)


@pytest.mark.parametrize("target", ["model.layer", "re:.*layer$", "Linear"])
def test_the_closest_target_gives_the_scheme(tmp_path, target):
    config, tensors, wanted = CASES["int4"]
    right = config["config_groups"]["group_0"] | {"targets": [target], "format": "pack-quantized"}
    wrong = {"targets": ["re:head", *["Linear"] * (target != "Linear")], "weights": {"num_bits": 8}}
    config = config | {"format": "mixed-precision", "config_groups": {"first": wrong, "second": right}}
    np.testing.assert_array_equal(values(write(tmp_path, config, tensors)), wanted)


def test_plain_layers_and_other_tensors(tmp_path):
    matrix = CODES.astype("bfloat16")
    tensors = {"h.10.up.weight": matrix, "h.9.c_proj.weight": matrix, "norm.weight": HALVES[0], "mask": CODES > 3}
    save(tmp_path / "any.safetensors", tensors)
    weights = load_weights(tmp_path / "any.safetensors")
    assert (list(weights), weights.tensor_names) == (["h.9.c_proj", "h.10.up"], sorted(tensors))
    np.testing.assert_array_equal(weights["h.9.c_proj"], matrix.T, strict=True)
    np.testing.assert_array_equal(weights.tensor("mask"), CODES > 3, strict=True)
    assert weights.get("norm") is None
    with pytest.raises(InvalidProblem, match=r"no layer 'h.10.up.weight'; the nearest is h.10.up$"):
        weights["h.10.up.weight"]
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert [operand.shape for operand in load_weights(tmp_path).values()] == [(32, 8), (8, 32)]


@pytest.mark.parametrize(
    ("name", "file", "config", "encoding"),
    [
        ("gptq", "config.json", {"text_config": {"quantization_config": GPTQ}}, "utf-8-sig"),
        ("gptq", "quantize_config.json", {"bits": 4.0, "group_size": 16, "desc_act": False}, "utf-16"),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 16, "version": "GEMM"}, "utf-8"),
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "utf-8"),
    ],
)
def test_other_places_for_the_config(tmp_path, name, file, config, encoding):
    write(tmp_path, None, CASES[name][1])
    (tmp_path / file).write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    np.testing.assert_array_equal(values(tmp_path), CASES[name][2])


def test_two_configs_complete_each_other_and_must_agree(tmp_path):
    write(tmp_path, GPTQ, CASES["gptq_v2"][1])
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    np.testing.assert_array_equal(values(tmp_path), ASYMMETRIC)
    (tmp_path / "quantize_config.json").write_text('{"group_size": 32}')
    with pytest.raises(InvalidProblem, match=r"group_size is 32 in .*quantize_config.json, but 16 in"):
        load_weights(tmp_path)


FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    """A layer whose scales are in another shard than its words."""
    (write(tmp_path, AWQ, {}) / "model.safetensors").unlink()
    files = {"model.layer.qweight": FIRST, "model.layer.qzeros": SECOND, "model.layer.scales": SECOND}
    for file in (FIRST, SECOND):
        save(tmp_path / file, {name: AWQ_TENSORS[name.split(".")[-1]] for name in files if files[name] == file})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    (tmp_path / f"._{FIRST}").write_bytes(b"\0\5\x16\7")
    return tmp_path


def test_shards_with_and_without_their_index(sharded):
    for source in (sharded, str(sharded / INDEX)):
        np.testing.assert_array_equal(values(source), ASYMMETRIC)
    (sharded / INDEX).unlink()
    np.testing.assert_array_equal(values(sharded), ASYMMETRIC)
    (sharded / "copy.safetensors").write_bytes((sharded / FIRST).read_bytes())
    with pytest.raises(InvalidProblem, match="qweight is in both"):
        load_weights(sharded)
    (sharded / SECOND).unlink()
    with pytest.raises(InvalidProblem, match=f"lacks the shard {SECOND}"):
        load_weights(sharded)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SECOND, lambda data: data[:-1], f"{SECOND} is not a whole safetensors file"),
        (SECOND, lambda data: b"", f"{SECOND} is not a whole"),
        (SECOND, lambda data: b"version https://git-lfs.github.com/spec/v1\n", f"{SECOND} is not a whole"),
        (INDEX, lambda data: data.replace(b"00002-of", b"00003-of"), "00003-of-00002.safetensors cannot be opened"),
        (INDEX, lambda data: data.replace(b"00002-of", b"00001-of"), "qzeros in .* which lacks it"),
        (INDEX, lambda data: data.replace(b'"model-', b'"../model-'), "a file in the same folder"),
        (INDEX, lambda data: b"{}", "weight_map is missing"),
        ("config.json", lambda data: data[:-1], "config.json cannot be read as JSON"),
        ("config.json", lambda data: b"[]", "give a JSON object"),
        ("config.json", lambda data: b"{}", "no config says how"),
    ],
)
def test_damaged_files(sharded, file, damage, message):
    (sharded / file).write_bytes(damage((sharded / file).read_bytes()))
    with pytest.raises(InvalidProblem, match=message):
        load_weights(sharded)


def test_wrong_sources(sharded):
    (sharded / "old").mkdir()
    (sharded / "old" / "pytorch_model.bin").write_bytes(b"")
    for source, message in [
        (sharded / "old", "has no .safetensors file"),
        (sharded / "old" / "pytorch_model.bin", "loading a pickle"),
        (sharded / "absent", "does not exist"),
        (sharded / SECOND, "also calls for qweight; load the whole folder"),
        (None, "source is a NoneType"),
    ]:
        with pytest.raises(InvalidProblem, match=message):
            load_weights(source)


def test_a_file_that_changes_is_not_misread(sharded):
    weights = load_weights(sharded)
    save(sharded / FIRST, {"other": np.zeros(1000)})
    with pytest.raises(InvalidProblem, match="has changed since it was opened"):
        weights["model.layer"]


@pytest.mark.parametrize(
    ("name", "config", "tensors", "error", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, {}, Unsupported, 'quant_method is "bitsandbytes"'),
        ("gptq", {"bits": 3}, {}, Unsupported, "bits is 3"),
        ("gptq", {"bits": "4"}, {}, InvalidProblem, "give a whole number"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, Unsupported, '"marlin"'),
        ("gptq", {"checkpoint_format": "gptq", "format": "gptq_v2"}, {}, Unsupported, "checkpoint_format is"),
        ("gptq", {"group_size": 0}, {}, InvalidProblem, "group_size is 0"),
        ("gptq", {"group_size": 8}, {}, InvalidProblem, r"layer model.layer of .*: scale has shape \(2, 8\)"),
        ("gptq", {"sym": True}, {}, InvalidProblem, "the config says symmetric"),
        ("gptq", {"desc_act": True}, {"g_idx": None}, InvalidProblem, "calls for g_idx"),
        ("gptq", {"dynamic": {"(": {}}}, {}, InvalidProblem, "no regular expression"),
        ("gptq", AWQ, {"g_idx": None}, InvalidProblem, "scale has shape"),
        ("awq", {"version": "gemv"}, {}, Unsupported, '"gemv"'),
        ("awq", {}, {"qweight": made.AWQ_WORDS[None]}, Unsupported, "save each expert by itself"),
        ("int4", {"format": "marlin-24"}, {}, Unsupported, '"marlin-24"'),
        ("int4", {"transform_config": {"config_groups": {}}}, {}, Unsupported, "transform_config is set"),
        ("int4", {"sparsity_config": {"format": "sparse-bitmask"}}, {}, Unsupported, '"sparse-bitmask"'),
        ("int4", {}, {"weight_shape": np.array([32, 8])}, InvalidProblem, r"weight_shape is \[32, 8\]"),
        ("int4", {}, {"weight_zero_point": made.COMPRESSED_ZEROS}, InvalidProblem, "says symmetric"),
        ("int4 asymmetric", {}, {"weight_zero_point": None}, InvalidProblem, "calls for weight_zero_point"),
        ("w4a8", {}, {"weight": CODES.T.astype("int8")}, InvalidProblem, "runs from 0 to 15"),
        ("nvfp4", {}, {"weight_global_scale": np.float32([0])}, InvalidProblem, "other than 0"),
        ("modelopt nvfp4", {}, {"pre_quant_scale": HALVES[0]}, Unsupported, "it has pre_quant_scale"),
        ("fp8 blocks", {}, {"weight_scale_inv": None}, InvalidProblem, "calls for weight_scale_inv"),
        ("fp8 blocks", {}, {"weight": FP8.astype("float16")}, InvalidProblem, "weight is float16"),
        ("fp8 blocks", {"weight_block_size": [128, 128]}, {}, InvalidProblem, "scale has shape"),
        ("fp8 blocks", {}, {"weight_scale_inv": np.float32(1)}, InvalidProblem, "scale has shape"),
        ("fp8 blocks", {"weight_block_size": [128]}, {}, InvalidProblem, "give two sizes"),
        ("quark", {"export": {"weight_format": "fake_quantized"}}, {}, Unsupported, '"fake_quantized"'),
    ],
)
def test_unknown_or_inconsistent(tmp_path, name, config, tensors, error, message):
    with pytest.raises(error, match=message):
        values(write(tmp_path, CASES[name][0] | config, CASES[name][1] | tensors))


def test_one_layer_is_in_memory_at_a_time(tmp_path):
    words, layers = np.zeros((256, 1024), "uint8"), 64
    parts = {"weight_packed": words, "weight_scale": np.zeros((256, 64), "uint8")}
    write(tmp_path, CASES["mxfp4"][0], {f"{i}.{part}": parts[part] for i in range(layers) for part in parts})
    tracemalloc.start()
    try:
        weights = load_weights(tmp_path)
        opening = tracemalloc.get_traced_memory()[1]
        shapes = [operand.shape for operand in weights.values()]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert shapes == [(2048, 256)] * layers
    assert opening < 2 * words.nbytes
    assert peak < layers * words.nbytes / 4


def test_importing_unigemm_leaves_safetensors_alone():
    code = "import sys, unigemm; sys.exit('safetensors' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
