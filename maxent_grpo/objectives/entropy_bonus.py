"""Stable GRPO on rewards plus a bonus for the rows of a group that were sampled with more entropy."""

from dataclasses import dataclass

from torch import Tensor

from maxent_grpo.core import with_entropy_bonus
from maxent_grpo.objectives.base import Evidence, Objective


@dataclass(frozen=True)
class EntropyBonus(Objective):
    title = "Stable GRPO with an entropy bonus"
    adds_to_rewards = True

    policy_entropy_bonus_coef: float

    @property
    def shifts_advantages(self) -> bool:
        return self.policy_entropy_bonus_coef > 0

    def shift(self, evidence: Evidence) -> Tensor:
        if not self.shifts_advantages:
            return super().shift(evidence)
        groups, coef = evidence.groups, self.policy_entropy_bonus_coef
        rewards = with_entropy_bonus(groups.rewards, evidence.old_entropies, groups.live, coef=coef)
        return evidence.estimate(rewards) - evidence.advantages
