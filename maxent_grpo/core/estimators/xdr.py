"""xDr.GRPO, from d'Aliberti's MaxEnt-GRPO project and its paper "Exploration Should Act at the Group Level"."""

import torch
from torch import Tensor

from maxent_grpo.core.estimators import estimator
from maxent_grpo.core.groups import centred, check_groups, softmax_over


@estimator("xdr", takes_bonus=True, tau="xdr_tau", max_length="max_completion_length")
def xdr_advantages(rewards: Tensor, lengths: Tensor, *, tau: float, max_length: int) -> Tensor:
    """G·w·A with A = r − mean r and w = softmax(A·n / (max_length·τ)). τ = 0 is uniform over the maximisers."""
    check_groups(rewards, lengths)
    scored = ~rewards.isnan()
    advantages, live = centred(rewards, scored), scored & (lengths > 0)
    utility = advantages * lengths / max_length
    if tau == 0:
        best = utility.masked_fill(~live, -torch.inf).amax(dim=1, keepdim=True)
        weights = softmax_over(torch.zeros_like(utility), live & (utility == best))
    else:
        weights = softmax_over(utility / tau, live)
    return live.sum(dim=1, keepdim=True) * weights * advantages
