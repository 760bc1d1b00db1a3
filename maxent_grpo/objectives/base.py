"""Stable GRPO, which is also the interface: every other objective changes some of its answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from maxent_grpo.core.groups import Groups

# Pairs of whether a rule on the options is broken, and the message for that case.
Rules = Iterator[tuple[object, str]]


@dataclass(frozen=True)
class Evidence:
    """What an objective may weigh. `logps` are sums over a row, and every tensor is (groups, G).

    Attributes:
        logps: under the weights as they are now. `old_logps` and `old_entropies` are the sampling policy's.
        scale: SEED's factor for the row's group, or 1.
        estimate: the run's advantage estimator, for other rewards.
    """

    groups: Groups
    advantages: Tensor
    logps: Tensor
    old_logps: Tensor
    old_entropies: Tensor
    ref_logps: Tensor
    scale: Tensor
    beta: float
    tau: float
    estimate: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class GroupLoss:
    """A loss on whole groups, in the place of advantages.

    Attributes:
        q, w: (groups, G) the target, and the weights made from it.
        gradient: (groups, G) of the summed losses, by each row's summed log-probability.
        losses: (groups,) for each term, under the name of its metric.
    """

    q: Tensor
    w: Tensor
    gradient: Tensor
    losses: dict[str, Tensor]


@dataclass(frozen=True)
class Objective:
    """A subclass's fields are the options that it reads, under their names in `GRPOConfig`."""

    title: ClassVar[str] = "Stable GRPO"
    is_native: ClassVar[bool] = False  # TRL's own rollout and loss are left alone.
    uses_advantages: ClassVar[bool] = True  # Otherwise it gives a `GroupLoss`.
    adds_to_rewards: ClassVar[bool] = False
    has_entropy_term: ClassVar[bool] = False
    has_tau: ClassVar[bool] = False

    def rules(self) -> Rules:
        yield from ()

    @property
    def shifts_advantages(self) -> bool:
        """Whether `shift` can be other than 0. It then needs the sampling policy's scores."""
        return False

    def shift(self, evidence: Evidence) -> Tensor:
        """(groups, G): what is added to each row's advantage."""
        return torch.zeros_like(evidence.advantages)

    def group_loss(self, evidence: Evidence) -> GroupLoss | None:
        return None

    def active_groups(self, groups: Groups) -> Tensor:
        """(groups,): those that a `GroupLoss` is averaged over."""
        return groups.live.sum(dim=1) >= 2

    @property
    def steers_alpha(self) -> bool:
        return False

    def alpha(self, kl: float | None) -> tuple[float, float]:
        """The weight of the entropy term after a step with this KL, and the multiplier that it includes."""
        return 0.0, 1.0

    def mean_entropy(self, row_sums: Tensor, row_lengths: Tensor, *, rows: int, tokens: int) -> Tensor | None:
        """These rows' part of the entropy term, if any, in a step with so many live `rows` and `tokens`."""
        return None
