"""Workloads from a model's config, against shapes worked out by hand."""

import json
from pathlib import Path

import pytest

from unigemm.workloads.suites import SUITES

DENSE = {
    "hidden_size": 640,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_hidden_layers": 3,
    "vocab_size": 1001,
    "torch_dtype": "float16",
}
LATENT = {"q_lora_rank": 192, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 200, "n_shared_experts": 2}
FP8 = "float8_e4m3fn"


def shapes(printed):
    return {entry["label"]: (entry["m"], entry["n"], entry["k"], entry["count"]) for entry in printed.json}


@pytest.mark.parametrize("config", [DENSE, {"model_type": "vision", "text_config": DENSE}])
def test_a_dense_model_with_fewer_key_heads_than_gpus(listing, config):
    assert shapes(listing(config, "--tokens 5 --tp 4")) == {
        "qkv": (5, 512, 640, 3),
        "o": (5, 640, 256, 3),
        "gate_up": (5, 768, 640, 3),
        "down": (5, 640, 384, 3),
        "lm_head": (5, 251, 640, 1),
    }


def test_latent_attention_and_experts(listing):
    config = DENSE | LATENT | EXPERTS | {"first_k_dense_replace": 1}
    assert shapes(listing(config, "--tokens 80 --tp 2")) == {
        "q_a": (80, 192, 640, 3),
        "q_b": (80, 192, 192, 3),
        "kv_a": (80, 80, 640, 3),
        "kv_b": (80, 224, 64, 3),
        "o": (80, 640, 96, 3),
        "gate_up": (80, 1536, 640, 1),
        "down": (80, 640, 768, 1),
        "router": (80, 16, 640, 2),
        "expert gate_up": (10, 200, 640, 32),
        "expert down": (10, 640, 100, 32),
        "shared gate_up": (80, 400, 640, 2),
        "shared down": (80, 640, 200, 2),
        "lm_head": (80, 501, 640, 1),
    }
    assert shapes(listing(config, "--tokens 1"))["expert down"] == (1, 640, 200, 4)


def test_an_mlp_without_a_gate(listing):
    config = {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": None}
    assert shapes(listing(config, "--tokens 9"))["up"] == (9, 256, 64, 2)


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, (FP8, FP8, [1, 128], [128, 128])),
        ({"quant_method": "fp8"}, (FP8, FP8, None, None)),
        ({"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}, ("float16", "int4", None, [64, 1])),
        ({"quant_method": "awq", "bits": 4, "zero_point": True}, ("float16", "uint4", None, [128, 1])),
        ({"quant_method": "mxfp4"}, ("float16", "float4_e2m1fn", None, [32, 1])),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {
                    "group_0": {
                        "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128},
                        "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "group_size": None},
                    }
                },
            },
            (FP8, "int4", [1, -1], [128, 1]),
        ),
    ],
)
@pytest.mark.parametrize(
    "exemption",
    [
        {"ignore": ["re:.*self_attn.*"]},
        {"exclude_modules": ["model.*.self_attn"]},
        {"ignored_layers": ["q_proj", "o_proj"]},
    ],
)
def test_quantized_models(listing, settings, want, exemption):
    entries = listing(DENSE | {"quantization_config": settings | exemption}, "--tokens 4").json
    types = {x["label"]: (x["a"], x["b"], x.get("a_block"), x.get("b_block")) for x in entries}
    assert types["down"] == types["gate_up"] == want
    assert types["qkv"] == types["lm_head"] == ("float16", "float16", None, None)
    assert listing(entries).json == entries


def test_a_quantized_model_runs(cli):
    small = DENSE | {"hidden_size": 64, "intermediate_size": 40, "head_dim": 8}
    for settings in ({"quant_method": "awq", "zero_point": True}, {"quant_method": "mxfp4"}, {"quant_algo": "NVFP4"}):
        Path("config.json").write_text(json.dumps(small | {"quantization_config": settings}))
        rows = cli("bench . --tokens 2 --device cpu --backend reference --rounds 3 --in-process --json").json[
            "problems"
        ]
        assert [row["measurements"][0]["status"] for row in rows] == ["passed"] * 5


def test_a_folder_with_modelopts_own_file(cli):
    Path("config.json").write_text(json.dumps(DENSE))
    settings = {"quant_algo": "FP8", "exclude_modules": ["model.layers.0.*"]}
    Path("hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    entries = cli("workload . --json --tokens 2").json
    assert {x["b"]: x["count"] for x in entries if x["label"] == "down"} == {FP8: 2, "float16": 1}
    assert {x["b"] for x in cli("workload . --json --dtype bf16").json} == {"bfloat16"}


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--tp 3", "num_attention_heads is 8, which --tp 3 does not divide"),
        ({}, "--tokens 1,many", "--tokens is 'many'"),
        ({"hidden_size": None}, "", "it has no hidden_size"),
        ({"hidden_size": [1]}, "", "hidden_size is a list"),
        ({"num_hidden_layers": 10**9}, "", "num_hidden_layers is 1000000000"),
        ({"quantization_config": {"quant_method": "new"}}, "", "--dtype"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "", "not a regular expression"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:(.*)*!"]}}, "", "may take hours"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:" + ".*" * 20 + "!"]}}, "", "may take hours"),
        ({"moe_num_experts": 64}, "", "'moe_num_experts' is not read"),
        ({"attn_layer_period": 8, "mamba_d_state": 16}, "", "hybrid model, but 'attn_layer_period' is not read"),
    ],
)
def test_bad_configs(listing, changes, flags, message):
    assert message in listing(DENSE | changes, flags, status=2).err


@pytest.mark.parametrize("name", SUITES)
def test_suites_take_tokens_and_types(cli, name):
    entries = cli(f"workload {name} --json --tokens 256 --tokens 512 --dtype w4a8").json
    assert {entry["m"] for entry in entries} == {256, 512}
    assert (entries[0]["a"], entries[0]["b"]) == (FP8, "int4")


def test_experts_get_no_more_rows_than_there_are_tokens_to_route(listing):
    entries = listing(DENSE | EXPERTS, "--tokens 9").json  # 18 visits to 16 experts, in each of 3 blocks
    assert {x["m"]: x["count"] for x in entries if x["label"] == "expert down"} == {1: 14 * 3, 2: 2 * 3}


def test_other_families_words_for_key_heads_and_shared_experts(listing):
    mistral = {"dim": 64, "hidden_dim": 96, "n_heads": 4, "n_kv_heads": 2, "n_layers": 1}
    assert shapes(listing(mistral, "--tokens 1"))["qkv"] == (1, 128, 64, 1)
    bigcode = {"model_type": "gpt_bigcode", "n_embd": 64, "n_head": 4, "n_layer": 1, "multi_query": True}
    found = shapes(listing(bigcode, "--tokens 1"))
    assert (found["qkv"], found["up"]) == ((1, 96, 64, 1), (1, 256, 64, 1))
    shared = DENSE | EXPERTS | {"n_shared_experts": None, "num_shared_experts": 3}
    assert shapes(listing(shared, "--tokens 1"))["shared down"] == (1, 640, 600, 3)


def test_a_gate_that_is_a_guess_is_marked_as_assumed(listing):
    assert "assumed to have a gate" in listing(DENSE | {"model_type": "vit", "hidden_act": "gelu"}).err
    assert "assumed to have a gate" not in listing(DENSE | {"model_type": "llama", "hidden_act": "silu"}).err
