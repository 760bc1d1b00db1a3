"""TRL's fused output head: for our packed rows, and with the vocabulary mask on TRL's own path."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import trl.trainer.utils
from torch import Tensor
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from trl.kernels import ChunkedLogProbFunction

from maxent_grpo.policies.head import Distribution
from maxent_grpo.swapping import swapped


def fused_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    distribution: Distribution,
    candidates: Tensor | None,
) -> Tensor:
    """See `policies.head.FusedHead`. It is Triton on CUDA and XPU, and plain torch elsewhere."""
    temperature, vocab_size, scale, cap = distribution
    settings = temperature, trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE, cap, scale, ("log_probs", "entropy")
    logps, entropies, *_ = _apply(vocab_size, hidden, weight, bias, targets, *settings, candidates, None)
    return torch.stack([logps, entropies], dim=1)


@contextmanager
def first_columns_only(vocab_size: int) -> Iterator[None]:
    """Make TRL's own calls of its head use the first `vocab_size` rows of the output layer."""
    narrowed = SimpleNamespace(apply=lambda *args: _apply(vocab_size, *args))
    with swapped(trl.trainer.utils, _ChunkedLogProbFunction=narrowed):
        yield


def _apply(vocab_size: int | None, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, *rest: Any) -> Any:
    def head_rows(parameter: Any) -> Any:
        rows = parameter if vocab_size is None else parameter[:vocab_size]
        if is_deepspeed_zero3_enabled() and not hasattr(rows, "ds_status"):
            from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

            rows.ds_status = ZeroParamStatus.AVAILABLE  # The kernel asks whether its weights are gathered.
        return rows

    targets = targets.clamp(max=(vocab_size or len(weight)) - 1)
    bias = None if bias is None else head_rows(bias)
    return ChunkedLogProbFunction.apply(hidden, head_rows(weight), bias, targets, *rest)
