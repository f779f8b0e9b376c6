"""Products inside PyTorch models: a differentiable operator, a quantized layer, and a call that swaps it in."""

from unigemm.torch.dense import matmul
from unigemm.torch.linear import Linear
from unigemm.torch.swapping import quantize_

__all__ = ["Linear", "matmul", "quantize_"]
