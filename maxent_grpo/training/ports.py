"""What the collaborators need of the trainer around them. `trl_adapter` provides it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import trl
from torch import Tensor, nn

from maxent_grpo.policies.base import Scores
from maxent_grpo.training.batches import Batch

DataRow = dict[str, Any]


class Reward(NamedTuple):
    function: Any
    name: str
    is_async: bool


class Live(Protocol):
    """Values that change while a run goes on, by TRL's hand or the user's, and so must be read anew each time.

    Attributes:
        first_prompt: in an evaluation, the number of prompts before those that are being sampled.
    """

    beta: float
    first_prompt: int

    @property
    def args(self) -> trl.GRPOConfig: ...
    @property
    def model(self) -> nn.Module: ...
    @property
    def training(self) -> bool: ...
    @property
    def step(self) -> int: ...
    @property
    def group_size(self) -> int: ...
    @property
    def rewards(self) -> list[Reward]: ...
    @property
    def reward_weights(self) -> Tensor: ...
    @property
    def recipe(self) -> dict[str, Any]: ...

    def log(self, figures: Mapping[str, float], *, replace: bool = False) -> None:
        """Add to the next line of the log, where they are averaged. `replace` takes back the last value of each."""


class Rewarded(NamedTuple):
    """This rank's rows as TRL sampled them, and the (rows, functions) rewards of all ranks."""

    batch: Batch
    prompts: list[Any]
    completions: list[Any]
    rewards: Tensor
    without_secrets: tuple[list[Any], list[Any]]  # The prompts and the completions.


class Sampling(Protocol):
    def sample_and_reward(self, inputs: list[DataRow]) -> Rewarded:
        """TRL does both in one method. It calls back the `Sampler` and the `RewardGuard`."""

    def micro_batches(self, loaded: list[Any]) -> Iterator[Batch]:
        """The micro-batches of a step. TRL calls back `Generation.generate` whenever it needs new rows."""

    def unlogged(self) -> AbstractContextManager[None]:
        """Nothing that is sampled in this block shows in the logs."""

    def show_advantages(self, advantages: Tensor) -> None:
        """Put ours in the place of TRL's in its table of completions."""

    def training_rows(self) -> Any: ...


class Scoring(Protocol):
    def score(self, model: nn.Module, batch: Batch, *, reference: bool) -> Scores:
        """Score on TRL's own path."""

    def autocast(self) -> AbstractContextManager[None]: ...
    def without_checkpointing(self) -> AbstractContextManager[None]: ...


class PolicyLoss(Protocol):
    """TRL's loss, and what follows from its settings."""

    @property
    def has_entropy_bonus(self) -> bool: ...
    @property
    def reads_micro_batch_statistics(self) -> bool: ...
    @property
    def needs_backward_on_every_rank(self) -> bool: ...

    def clipped(self, model: nn.Module, batch: Batch, scores: Scores, parts: int, mean_length: float | None) -> Tensor:
        """The loss of `parts` micro-batches, which are already scored. `mean_length` replaces Dr.GRPO's constant."""

    def unclipped(self, model: nn.Module, batch: Batch, scores: Scores, parts: int) -> Tensor:
        """The same with −Σ ratio·advantage / rows as the loss."""
