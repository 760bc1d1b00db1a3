"""Linear layers on the few rows of a decoding step, on an x86 CPU in float32.

BLAS copies the weights into a layout of its own at each call, which costs more than the product with so few rows.
oneDNN, with the operands exchanged, reads the weights where they lie.
On Intel, MKL is quicker still if it keeps its copy.
"""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from maxent_grpo.swapping import swapped

# With fewer rows Intel's BLAS makes no such copy, and with more the copy pays.
FEWEST_ROWS, MOST_ROWS = 4, 48
# Below this many weights, the call costs more than it saves.
FEWEST_WEIGHTS = 2**16
# A copy costs about as much as it saves in so many calls.
CALLS_BEFORE_COPY = 6

_stock_linear = functional.linear


def few_row_products(device: torch.device) -> AbstractContextManager[object]:
    """No weight may change within it."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        return swapped(functional, linear=_Linear())
    return nullcontext()


class _Linear:
    """`functional.linear`. Only weights that are trained get a copy: the run needs that room later, for gradients."""

    def __init__(self) -> None:
        self._misses = Counter[Tensor]()
        self._copies: dict[Tensor, tuple[Tensor, int]] = {}
        is_intel = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
        self._may_copy = is_intel and torch.backends.mkl.is_available()

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        count = input.shape[:-1].numel()
        is_few = FEWEST_ROWS <= count <= MOST_ROWS and input.dtype == torch.float32
        if not is_few or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return _stock_linear(input, weight, bias)
        copy, size = self._copies.get(weight, (None, 0))  # A copy is laid out for one number of rows.
        if count == size:
            return torch.ops.mkl._mkl_linear.default(input, copy, weight, bias, size)
        if not _is_plain(weight):
            return _stock_linear(input, weight, bias)
        rows = input.reshape(count, -1).contiguous()
        if size / 2 < count < size:
            output = self(functional.pad(rows, (0, 0, 0, size - count)), weight, bias)[:count]
        else:
            self._note_miss(weight, count)
            output = torch.ops.mkldnn._linear_pointwise.default(weight, rows, None, "none", [], "").T.contiguous()
            output = output if bias is None else output.add_(bias)
        return output.view(*input.shape[:-1], -1)

    def _note_miss(self, weight: Tensor, count: int) -> None:
        if self._may_copy and isinstance(weight, nn.Parameter) and weight.requires_grad:
            self._misses[weight] += 1
            if not self._misses[weight] % CALLS_BEFORE_COPY:
                self._copies[weight] = torch.ops.mkl._mkl_reorder_linear_weight(weight, count), count


def _is_plain(weight: Tensor) -> bool:
    is_dense = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.is_contiguous()
    return is_dense and weight.dtype == torch.float32 and weight.ndim == 2 and weight.numel() >= FEWEST_WEIGHTS
