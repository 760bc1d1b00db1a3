"""Rarity. For 0/1 rewards it is IPS-GRPO (Sinha, Elango and Liu, arXiv:2601.21669), divided by G."""

import torch
from torch import Tensor

from maxent_grpo.core.estimators import estimator
from maxent_grpo.core.estimators.grpo import grpo_advantages
from maxent_grpo.core.groups import check_groups


@estimator("rarity", share="rarity_share", scale="scale_rewards")
def rarity_advantages(
    rewards: Tensor,
    successes: Tensor,
    modes: Tensor,
    live: Tensor | None = None,
    correctness: Tensor | None = None,
    *,
    share: float = 1.0,
    scale: str = "none",
) -> Tensor:
    """GRPO's advantages, after each of the n successes in one mode has lost share·c·(1 − 1/n).

    With 0/1 rewards and a share of 1, each distinct solution earns 1 in all. Centred in the group, that follows the
    gradient of Σ distinct@k / k over k < G, which is largest when the policy is uniform over the valid answers.
    docs/exploration.md has the derivation.

    Args:
        modes: integers that are equal where two rows of a group are the same solution.
        live: false for rows that are masked out of the loss, and so count in no mode.
        correctness: c, what the checker added to each row's reward. By default it is all of it.
    """
    check_groups(rewards, successes, modes)
    scored, credit = ~rewards.isnan(), (rewards if correctness is None else correctness).nan_to_num().clamp(min=0)
    correct = successes & (scored if live is None else live)
    counts = ((modes[:, :, None] == modes[:, None, :]) & correct[:, None, :]).sum(dim=2).to(rewards.dtype)
    losses = share * credit * (1 - 1 / counts.clamp(min=1))
    # A checker may give failures partial credit. A success keeps at least the most that it gave one in this group.
    lead = credit - credit.where(scored & ~successes, 0).amax(dim=1, keepdim=True)
    losses = torch.minimum(losses, max(share, 1) * lead.clamp(min=0))
    return grpo_advantages(rewards - losses.where(correct, 0), scale=scale)
