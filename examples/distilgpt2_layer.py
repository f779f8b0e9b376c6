"""Quantizes a layer of distilbert/distilgpt2 to int4, and runs it on that model's own activations in fp8.

    pip install torch transformers
    python examples/distilgpt2_layer.py [LAYER.safetensors]

The layer and its activations are kept in LAYER.safetensors if one is named. A machine that has this file needs
neither the model nor those two packages.
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

import unigemm

MODEL = "distilbert/distilgpt2"
TEXT = (
    "A matrix product is most of what a language model does. Each token is multiplied by the same weights, so "
    "reading those weights from memory sets the pace, and storing them in four bits makes the model faster."
)


def record_layer():
    """The first feed-forward layer of the third block, with what goes into it and what comes out of its GELU."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    mlp = model.h[2].mlp
    layer = {"weight": mlp.c_fc.weight, "bias": mlp.c_fc.bias}  # GPT-2 stores its weights as [k, n]
    mlp.c_fc.register_forward_hook(lambda module, inputs, output: layer.update(tokens=inputs[0]))
    mlp.act.register_forward_hook(lambda module, inputs, output: layer.update(output=output))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return {name: tensor.detach().numpy() for name, tensor in layer.items()}


def run_layer(layer, device):
    plain = unigemm.GemmProblem(layer["tokens"], layer["weight"], bias=layer["bias"]).to(device)
    w = unigemm.quantize(plain.b, "int4", block=(128, 1))
    x = unigemm.quantize(plain.a, "float8_e4m3fn", block=(1, -1))
    problem = unigemm.GemmProblem(x, w, bias=plain.bias, activation="gelu_tanh")
    plan = unigemm.plan(problem)
    result = plan()
    verdict = unigemm.verify(problem, result)
    loss = np.linalg.norm(unigemm.to_numpy(result) - layer["output"]) / np.linalg.norm(layer["output"])
    print(f"{device}: {plan}")
    print(f"    against exact arithmetic on the quantized operands, {verdict}")
    print(f"    quantizing moved the output by {loss:.1%}, in {w.nbytes / layer['weight'].nbytes:.0%} of the memory")
    return verdict.ok


def main(kept=None):
    if kept and Path(kept).exists():
        layer = safetensors.numpy.load_file(kept)
    else:
        layer = record_layer()
        if kept:
            safetensors.numpy.save_file(layer, kept)
    passed = [run_layer(layer, device) for device in unigemm.devices()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
