"""Pass@k training, arXiv:2508.10751."""

from math import comb, sqrt

import torch
from torch import Tensor

from maxent_grpo.core.estimators import estimator
from maxent_grpo.core.groups import check_groups


@estimator("pass_at_k", k="pass_at_k_train")
def pass_at_k_advantages(rewards: Tensor, successes: Tensor, *, k: int) -> Tensor:
    """The mean standardised pass@k of the k-subsets of the group that hold the row."""
    check_groups(rewards, successes)
    scored = ~rewards.isnan()
    counts = zip(scored.sum(dim=1).tolist(), (successes & scored).sum(dim=1).tolist(), strict=True)
    values = rewards.new_tensor([_success_and_failure(size, hits, min(k, size)) for size, hits in counts])
    return torch.where(successes, values[:, :1], values[:, 1:]).where(scored, 0)


def _success_and_failure(size: int, hits: int, k: int) -> tuple[float, float]:
    miss = comb(size - hits, k) / comb(size, k)
    if miss in (0, 1):
        return 0.0, 0.0
    sigma = sqrt(miss * (1 - miss))
    return miss / sigma, (miss - comb(size - hits - 1, k - 1) / comb(size - 1, k - 1)) / sigma
