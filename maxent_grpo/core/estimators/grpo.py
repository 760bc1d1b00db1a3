"""GRPO. Shao et al. 2024, arXiv:2402.03300. Without the division it is Dr.GRPO, Liu et al. 2025, arXiv:2503.20783."""

from torch import Tensor

from maxent_grpo.core.estimators import estimator
from maxent_grpo.core.groups import centred, check_groups, deviation


@estimator("grpo", takes_bonus=True, scale="scale_rewards")
def grpo_advantages(rewards: Tensor, *, scale: str = "group") -> Tensor:
    """A = (r − mean r) / (σ + 1e-4) as in TRL, with σ of the `group`, of the `batch`, or (`none`) no division.

    A tied group gets exactly 0, whatever rounding would make of it.
    """
    check_groups(rewards)
    scored = ~rewards.isnan()
    advantages = centred(rewards, scored)
    if scale == "none":
        return advantages
    shape = {"batch": (1, -1), "group": tuple(rewards.shape)}[scale]
    return advantages / (deviation(rewards.reshape(shape), scored.reshape(shape), correction=1) + 1e-4)
