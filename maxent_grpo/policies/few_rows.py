"""Linear layers on the few rows of a decoding step, on an x86 CPU in float32.

BLAS copies the weights into a layout of its own at each call, which costs more than the product with so few rows.
oneDNN, with the operands exchanged, reads the weights once where they lie.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from maxent_grpo.swapping import swapped

# With fewer rows Intel's BLAS makes no such copy, and with more the copy pays.
FEWEST_ROWS, MOST_ROWS = 8, 48
# Below this many weights, the call costs more than it saves.
FEWEST_WEIGHTS = 2**16

_stock_linear = functional.linear


def few_row_products(device: torch.device) -> AbstractContextManager[object]:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        return swapped(functional, linear=_linear)
    return nullcontext()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, under its own names for the arguments."""
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.ndim == 2 and weight.is_contiguous()
    if not (is_plain and weight.numel() >= FEWEST_WEIGHTS and FEWEST_ROWS <= input.shape[:-1].numel() <= MOST_ROWS):
        return _stock_linear(input, weight, bias)
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or {input.dtype, weight.dtype} != {torch.float32}:
        return _stock_linear(input, weight, bias)
    rows = input.reshape(-1, weight.size(1)).contiguous()
    output = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", [], "").T.contiguous()
    return (output if bias is None else output.add_(bias)).view(*input.shape[:-1], -1)
