"""max@k, for graded rewards: the leave-one-out estimator of PKPO (arXiv:2505.15201), scaled."""

from math import comb

import torch
from torch import Tensor

from maxent_grpo.core.estimators import estimator
from maxent_grpo.core.groups import check_groups


@estimator("max_at_k", k="pass_at_k_train")
def max_at_k_advantages(rewards: Tensor, *, k: int) -> Tensor:
    """The mean, over the k-subsets of the group that hold the row, of their best reward less their best without it.

    With ranks ascending from 1 that is A_i = Σ_{j<i} C(j−1, k−2)·(r_(i) − r_(j)) / C(G−1, k−1). It is not centred.
    """
    check_groups(rewards)
    if k < 2:
        raise ValueError(f"max_at_k needs pass_at_k_train >= 2, not {k}: a subset of one has no best without it.")
    ranked, order = rewards.sort(dim=1)  # Rows that nobody scored come last.
    shares = rewards.new_tensor([_runner_up_shares(n, k, rewards.size(1)) for n in (~rewards.isnan()).sum(1).tolist()])
    # Summing the gaps between neighbours, not the rewards, leaves rows that tie with the lowest at exactly 0.
    gains = (ranked.diff(dim=1).nan_to_num() * shares.cumsum(dim=1)[:, :-1]).cumsum(dim=1)
    advantages = torch.zeros_like(rewards).scatter(1, order[:, 1:], gains)
    return advantages.where(~rewards.isnan(), 0)


def _runner_up_shares(scored: int, k: int, size: int) -> list[float]:
    """For each rank from 0, the share of a higher row's subsets in which that rank is the best of the others."""
    k = min(k, scored)
    return [comb(rank, k - 2) / comb(scored - 1, k - 1) if rank < scored - 1 else 0.0 for rank in range(size)]
