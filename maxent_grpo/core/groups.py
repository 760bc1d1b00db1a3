"""The record of whole groups that every objective reads, and masked statistics over it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Groups:
    """One generation batch over all ranks. Every tensor is (groups, G), on the CPU.

    Attributes:
        rewards: total rewards in float64, NaN where no reward function scored the row.
        lengths: tokens that count in the loss.
        successes: whether the row is a correct answer.
        answers: rows of a group have equal numbers here when they give the same final answer, right or wrong.
        modes: likewise for successes that are the same solution. Each failure has a number of its own.
        correctness: what the reward that decides on success added to the total.
    """

    rewards: Tensor
    lengths: Tensor
    successes: Tensor
    answers: Tensor
    modes: Tensor
    correctness: Tensor

    @property
    def scored(self) -> Tensor:
        return ~self.rewards.isnan()

    @property
    def live(self) -> Tensor:
        return self.scored & (self.lengths > 0)

    def tensors(self) -> dict[str, Tensor]:
        """What an estimator may ask for by name, beside the rewards."""
        return {name: value for name, value in vars(self).items() if name != "rewards"} | {"live": self.live}

    def per_token(self, sums: Tensor) -> Tensor:
        return sums / self.lengths.clamp(min=1)


def check_groups(rewards: Tensor, *others: Tensor) -> None:
    """A flat batch would broadcast in silence, and give the advantages of other groups."""
    shapes = [tuple(tensor.shape) for tensor in (rewards, *others)]
    if rewards.dim() != 2 or len(set(shapes)) > 1 or not rewards.is_floating_point():
        raise ValueError(f"Expected float rewards, and all tensors as (groups, G), but got {rewards.dtype}, {shapes}.")


def is_tied(values: Tensor, counted: Tensor) -> Tensor:
    """(groups, 1): whether all counted values of a group are equal."""
    highest = values.masked_fill(~counted, -torch.inf).amax(dim=1, keepdim=True)
    return ((values == highest) | ~counted).all(dim=1, keepdim=True)


def centred(values: Tensor, counted: Tensor) -> Tensor:
    """Each value less the mean of its group. Exactly 0 where not counted, and throughout a tied group."""
    mean = values.where(counted, 0).sum(dim=1, keepdim=True) / counted.sum(dim=1, keepdim=True).clamp(min=1)
    return (values - mean).where(counted & ~is_tied(values, counted), 0)


def deviation(values: Tensor, counted: Tensor, *, correction: int) -> Tensor:
    """(groups, 1): the standard deviation of each group's counted values."""
    count = (counted.sum(dim=1, keepdim=True) - correction).clamp(min=1)
    return (centred(values, counted).square().sum(dim=1, keepdim=True) / count).sqrt()


def log_softmax_over(values: Tensor, live: Tensor) -> Tensor:
    """Log-softmax over each group's live rows. Other rows get 0, so that sums over them need no care."""
    return values.masked_fill(~live, torch.finfo(values.dtype).min).log_softmax(dim=1).where(live, 0)


def softmax_over(values: Tensor, live: Tensor) -> Tensor:
    """Softmax over each group's live rows. Other rows get probability 0."""
    return log_softmax_over(values, live).exp().where(live, 0)
