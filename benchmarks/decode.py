"""One decode step at batch 1 of a Llama-3-8B-shaped stack with random weights, in a CUDA graph.

The time in the linear layers is the step's time less that of the same step with each of them replaced by a stored
result. It therefore includes quantizing their inputs, and every gap between their kernels and their neighbours.
"""

import copy

import torch
from timing import device_us, report
from torch import nn
from torch.nn import functional

import unigemm.torch

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, HEAD, VOCABULARY = 32, 4096, 14336, 32, 8, 128, 128256
CONTEXT = 512


class Block(nn.Module):
    """q, k and v are one layer, as are gate and up, which is how inference servers hold them."""

    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD, bias=False)
        self.o = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.gate_up = nn.Linear(HIDDEN, 2 * INNER, bias=False)
        self.down = nn.Linear(INNER, HIDDEN, bias=False)
        self.register_buffer("cache", torch.randn(2, 1, KV_HEADS, CONTEXT, HEAD))

    def forward(self, x):
        q, new = self.qkv(self.before_attention(x)).split([HIDDEN, 2 * KV_HEADS * HEAD], -1)
        self.cache[..., -1, :] = new.view(2, 1, KV_HEADS, HEAD)
        # The heads that share a key count as one head's queries.
        attended = functional.scaled_dot_product_attention(q.view(1, KV_HEADS, -1, HEAD), *self.cache)
        x = x + self.o(attended.reshape(1, HIDDEN))
        gate, up = self.gate_up(self.before_mlp(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Stored(nn.Module):
    """Stands for a linear layer, and launches nothing."""

    def __init__(self, columns):
        super().__init__()
        self.result = torch.randn(1, columns)

    def forward(self, x):
        return self.result


def sharing_weights(model):
    """A copy whose layers can be replaced."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def held_bytes(model, names):
    layers = map(model.get_submodule, names)
    return sum(x.nbytes for layer in layers for x in (*layer.parameters(), *layer.buffers()))


def main():
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    blocks = [Block() for _ in range(LAYERS)]
    dense = nn.Sequential(*blocks, nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, VOCABULARY, bias=False))
    models = {name: sharing_weights(dense) for name in ("fp8 x int4", "bf16 x int4", "none")} | {"bf16": dense}
    names = unigemm.torch.quantize_(models["fp8 x int4"], "int4", activations="float8_e4m3fn")
    for name in names:
        weight = models["fp8 x int4"].get_submodule(name).weight
        models["bf16 x int4"].set_submodule(name, unigemm.torch.Linear(weight))
        models["none"].set_submodule(name, Stored(weight.shape[1]))
    x = torch.randn(1, HIDDEN)
    steps = device_us({name: [lambda model=model: model(x)] for name, model in models.items()}, launches=1)

    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    print("whole steps:", ", ".join(f"{name} {time:.0f} us" for name, time in steps.items()))
    for name, most in (("fp8 x int4", 1 / 3), ("bf16 x int4", None)):
        report(f"linear layers, {name}", steps[name] - steps["none"], steps["bf16"] - steps["none"], "bf16", most)
    report("their memory", *(held_bytes(models[x], names) / 2**20 for x in ("fp8 x int4", "bf16")), "bf16", 0.28, "MiB")
    return models


if __name__ == "__main__":
    with torch.no_grad():
        main()
