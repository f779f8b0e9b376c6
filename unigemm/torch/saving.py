"""Quantized weights as the entries of a `state_dict`, in a layout that no device decides. docs/torch.md gives it."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from unigemm.dtypes import FOUR_BIT
from unigemm.errors import InvalidProblem
from unigemm.quantized import Quantized, make_8bit

FORMAT = 1
ENTRIES = "weight_format", "weight_codes", "weight_scale", "weight_zero"


def to_entries(weight: Quantized, activations: str | None) -> dict[str, Any]:
    """Every entry is a contiguous tensor, as safetensors needs."""
    codes = weight.values.mT
    if weight.dtype in FOUR_BIT:
        nibbles = torch.nn.functional.pad(codes & 15, (0, codes.shape[-1] % 2)).to(torch.uint8)
        codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    about = {"unigemm_linear": FORMAT, "dtype": weight.dtype, "shape": weight.shape, "block": weight.block}
    scale, zero = weight._grid(1), weight._grid(2)
    about |= {
        "factor": weight._factor,
        "scale": scale is not None,
        "zero": zero is not None,
        "activations": activations,
    }
    tensors = torch.tensor([*json.dumps(about).encode()], dtype=torch.uint8, device="cpu"), codes, scale, zero
    return {name: tensor.contiguous() for name, tensor in zip(ENTRIES, tensors, strict=True) if tensor is not None}


def from_entries(entries: Mapping[str, Any], device: Any) -> tuple[Quantized, str | None]:
    """The weights on `device`, and the dtype of their activations. They share no memory with `entries`."""
    about = json.loads(bytes(entries["weight_format"].tolist()))
    if about["unigemm_linear"] != FORMAT:
        raise InvalidProblem(f"it has format {about['unigemm_linear']!r}, not {FORMAT}; a later unigemm may read it")
    codes = entries["weight_codes"].to(device, copy=True)
    scale, zero = (entries[f"weight_{x}"].to(device, copy=True) if about[x] else None for x in ("scale", "zero"))
    (*experts, k, n), dtype, block = about["shape"], about["dtype"], tuple(about["block"])
    wanted = (torch.uint8, *experts, n, (k + 1) // 2) if dtype in FOUR_BIT else (getattr(torch, dtype), *experts, n, k)
    if (codes.dtype, *codes.shape) != wanted:
        raise InvalidProblem(f"weight_codes must be {wanted[0]} of shape {wanted[1:]} for {dtype} weights of {k}x{n}")
    if dtype not in FOUR_BIT:
        return make_8bit((codes.mT, scale, zero), block, about["factor"], None), about["activations"]
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., :k].to(torch.int8)
    made = Quantized(((nibbles ^ 8) - 8 if dtype == "int4" else nibbles).mT, scale, zero, block=block, dtype=dtype)
    return Quantized._from_storage(made._stored, made.shape, block, about["factor"]), about["activations"]
