"""What stands beside an estimator: the entropy bonus on rewards, and advantages for scored turns."""

import torch
from torch import Tensor

from maxent_grpo.core.groups import centred, deviation


def with_entropy_bonus(rewards: Tensor, entropies: Tensor, live: Tensor, *, coef: float) -> Tensor:
    """The rewards r + coef·σ·z: z is the z-score of a row's mean entropy in its group, σ the batch's reward spread."""
    z = centred(entropies, live) / deviation(entropies, live, correction=0).clamp(min=1e-6)
    sigma = deviation(rewards.reshape(1, -1), ~rewards.isnan().reshape(1, -1), correction=0).item()
    return rewards + coef * (sigma or 1.0) * z


def span_advantages(scores: list[list[float]]) -> list[list[float]]:
    """For one group of trajectories: standardise all scores together, then sum from each span to the end."""
    flat = torch.tensor([[score for trajectory in scores for score in trajectory]], dtype=torch.float64)
    counted = torch.ones_like(flat, dtype=torch.bool)
    standard = (centred(flat, counted) / (deviation(flat, counted, correction=0) + 1e-8))[0]
    return [part.flip(0).cumsum(0).flip(0).tolist() for part in standard.split([len(each) for each in scores])]
