"""Listwise MaxEnt: match the policy's distribution over a group to weights made from its rewards.

From d'Aliberti's MaxEnt-GRPO project. Every tensor is (groups, G), and rows that are not `live` take no part.
"""

import torch
from torch import Tensor

from maxent_grpo.core.groups import log_softmax_over, softmax_over
from maxent_grpo.core.limits import within_limit


def listwise_log_targets(rewards: Tensor, live: Tensor, *, temperature: float, epsilon: float) -> Tensor:
    """log q, with q = softmax(r / T)·(1 − ε·G) + ε. In logarithms, so that ε = 0 cannot underflow."""
    kept = (1 - epsilon * live.sum(dim=1, keepdim=True).double()).clamp(min=0)
    floor = torch.tensor(epsilon, dtype=torch.float64).log()
    return torch.logaddexp(log_softmax_over(rewards / temperature, live) + kept.log(), floor.to(rewards.device))


def listwise_weights(log_targets: Tensor, ref_scores: Tensor, live: Tensor, *, beta: float, tau: float) -> Tensor:
    """w = softmax((log q + β·ρ) / τ)."""
    return softmax_over((log_targets + beta * ref_scores) / tau, live)


def listwise_loss(scores: Tensor, weights: Tensor, live: Tensor) -> Tensor:
    """(groups,): −Σ w·log softmax(s)."""
    return -(weights * log_softmax_over(scores, live)).sum(dim=1)


def clip_loss(
    scores: Tensor,
    old_scores: Tensor,
    weights: Tensor,
    live: Tensor,
    *,
    baseline: float | None,
    clip_range: tuple[float, float],
    limit: float,
) -> Tensor:
    """(groups,): −Σ min(c·a, clip(c)·a), with c = exp(s − s_old) and a = w − baseline (None: 1/G)."""
    uniform = 1 / live.sum(dim=1, keepdim=True).clamp(min=1).double()
    advantages = (weights - (uniform if baseline is None else baseline)).where(live, 0)
    ratio = (scores - within_limit(old_scores, scores, limit)).exp()
    clipped = ratio.clamp(1 - clip_range[0], 1 + clip_range[1])
    return -torch.minimum(ratio * advantages, clipped * advantages).sum(dim=1)


def weight_entropy(weights: Tensor) -> Tensor:
    """(groups,): −Σ w·log w."""
    return torch.special.entr(weights).sum(dim=1)
