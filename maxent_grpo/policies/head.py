"""The output head on chosen positions, in chunks, so that the logits of all tokens never exist at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from maxent_grpo.policies.logits import log_distribution, token_scores

# Logits in one chunk: 128 MB of float32 on a CPU, 512 MB on an accelerator.
CHUNK_LOGITS = {"cpu": 2**25, "accelerator": 2**27}


class Distribution(NamedTuple):
    """softmax(cap · tanh(scale · y / cap) / temperature), over the first `vocab_size` outputs y of the head."""

    temperature: float
    vocab_size: int | None
    scale: float = 1.0
    cap: float | None = None


# (hidden, weight, bias, targets, distribution, candidates) → (targets, 2), with one hidden state for each target.
# `candidates` is None or (targets, K) ids, padded with −1: each log-probability is then normalised over those alone.
FusedHead = Callable[[Tensor, Tensor, Tensor | None, Tensor, Distribution, Tensor | None], Tensor]


class _Chunk(NamedTuple):
    """Some hidden states, and the targets that they predict: their places, their ids, and each one's state."""

    states: slice
    places: Tensor
    targets: Tensor
    owners: Tensor


def head_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, sources: Tensor, targets: Tensor, distribution: Distribution
) -> Tensor:
    """(targets, 2): the log-probability of each target, and the entropy, from the state `hidden[source]`.

    `sources` and `targets` are on the CPU. A state that predicts several targets goes through the head once.
    """
    device, vocab = weight.device, distribution.vocab_size or len(weight)
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden.dtype
    distinct, owners = sources.unique(return_inverse=True)
    hidden = hidden[distinct.to(hidden.device)].to(device, dtype)
    size = max(1, CHUNK_LOGITS["cpu" if hidden.is_cpu else "accelerator"] // vocab)
    chunks = []
    for start in range(0, len(hidden), size):
        places = ((start <= owners) & (owners < start + size)).nonzero()[:, 0]
        parts = places, targets[places].clamp(max=vocab - 1), owners[places] - start
        chunks.append(_Chunk(slice(start, start + size), *(part.to(device) for part in parts)))
    with torch.autocast(device.type, enabled=False):
        return _ChunkedHead.apply(hidden, weight, bias, chunks, distribution._replace(vocab_size=vocab))


class _ChunkedHead(torch.autograd.Function):
    """A lone chunk is kept for the backward pass; several are computed again there."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunks: Any, distribution: Distribution
    ) -> Tensor:
        ctx.chunks, ctx.distribution = chunks, distribution
        parameters = _cast(weight, bias, distribution.vocab_size, hidden.dtype)
        scores = hidden.new_empty((sum(len(chunk.places) for chunk in chunks), 2), dtype=torch.float32)
        for chunk in chunks:
            log_probs, tanh = _log_probs(linear(hidden[chunk.states], *parameters), distribution)
            scores[chunk.places] = token_scores(log_probs, chunk.targets, chunk.owners)
        kept = (log_probs, tanh) if len(chunks) == 1 else (None, None)
        ctx.save_for_backward(hidden, weight, bias, scores[:, 1:].clone(), *kept)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, entropies, log_probs, tanh = ctx.saved_tensors
        distribution, vocab = ctx.distribution, ctx.distribution.vocab_size
        parameters = _cast(weight, bias, vocab, hidden.dtype)
        grad = grad * (distribution.scale / distribution.temperature)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in ctx.chunks:
            states = hidden[chunk.states]
            if len(ctx.chunks) > 1:
                log_probs, tanh = _log_probs(linear(states, *parameters), distribution)
            grad_logits = _grad_logits(log_probs, chunk, entropies[chunk.places], grad[chunk.places])
            if tanh is not None:
                grad_logits *= 1 - tanh.square()
            grad_hidden[chunk.states] = grad_logits.to(hidden.dtype) @ parameters[0]
            if grad_weight is not None:  # In float32: rounding each chunk's part to 16 bits would bias their sum.
                grad_weight[:vocab].addmm_(grad_logits.T, states.float())
            if grad_bias is not None:
                grad_bias[:vocab] += grad_logits.sum(dim=0)
        return grad_hidden, grad_weight, grad_bias, None, None


def _log_probs(outputs: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor | None]:
    """The log-probabilities, and the tanh of the cap, if there is one."""
    temperature, _, scale, cap = distribution
    if cap is None:
        return log_distribution(outputs, temperature / scale, None), None
    tanh = (outputs.float() * (scale / cap)).tanh_()
    return log_distribution(tanh, temperature / cap, None), tanh


def _cast(weight: Tensor, bias: Tensor | None, vocab: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return weight[:vocab].to(dtype), None if bias is None else bias[:vocab].to(dtype)


def _grad_logits(log_probs: Tensor, chunk: _Chunk, entropies: Tensor, grad: Tensor) -> Tensor:
    """∂ℓ/∂z = onehot − p and ∂H/∂z = −p·(log p + H), weighted by the two columns of `grad`, and summed by state."""
    totals = grad.new_zeros(len(log_probs), 2).index_put_((chunk.owners,), grad, accumulate=True)
    factor, grad_entropy = totals[:, :1], totals[:, 1:]
    if grad_entropy.any():
        entropy = entropies.new_empty(len(log_probs), 1).index_copy_(0, chunk.owners, entropies)
        factor = (log_probs + entropy).mul_(grad_entropy).add_(factor)
    return log_probs.exp().mul_(factor).neg_().index_put_((chunk.owners, chunk.targets), grad[:, 0], accumulate=True)
