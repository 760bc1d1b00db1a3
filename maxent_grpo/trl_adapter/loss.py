"""Run TRL's own loss on scores that have already been computed."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maxent_grpo.policies.base import Scores
from maxent_grpo.swapping import swapped
from maxent_grpo.training.batches import Batch, split
from maxent_grpo.trl_adapter.live import TrlTrainer, mode


@dataclass
class TrlLoss:
    trainer: TrlTrainer
    stock: TrlTrainer

    @property
    def has_entropy_bonus(self) -> bool:
        return self.trainer._entropy_bonus_enabled

    @property
    def reads_micro_batch_statistics(self) -> bool:
        """These terms of TRL's are means or quantiles over a micro-batch."""
        return self.trainer.loss_type == "bnpo" or self.has_entropy_bonus or self.trainer.top_entropy_quantile < 1

    @property
    def needs_backward_on_every_rank(self) -> bool:
        trainer = self.trainer
        return trainer.accelerator.num_processes > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled

    def clipped(self, model: nn.Module, batch: Batch, scores: Scores, parts: int, mean_length: float | None) -> Tensor:
        replaces = mean_length is not None and self.trainer.loss_type == "dr_grpo"
        with swapped(self.trainer, max_completion_length=mean_length) if replaces else nullcontext():
            return self._loss(model, batch, scores, parts, unlogged=())

    def unclipped(self, model: nn.Module, batch: Batch, scores: Scores, parts: int) -> Tensor:
        with (
            swapped(self.trainer, loss_type="dr_grpo", max_completion_length=1, importance_sampling_level="token"),
            swapped(self.trainer, epsilon_low=math.inf, epsilon_high=math.inf, beta=0.0),
            swapped(self.trainer.args, delta=None),
        ):
            return self._loss(model, batch, scores, parts, unlogged=("clip_ratio/",))

    def _loss(self, model: nn.Module, batch: Batch, scores: Scores, parts: int, unlogged: tuple[str, ...]) -> Tensor:
        """TRL's loss scores first, divides by the accumulation steps, and gathers: all ranks must call it alike."""
        trainer, size = self.trainer, len(scores.logps) // parts
        losses, logged = [], defaultdict[str, list[float]](list)
        for number, micro_batch in enumerate(split(batch, size)):
            rows = slice(number * size, (number + 1) * size)
            ready = Scores(scores.logps[rows], scores.entropies[rows], scores.aux_loss)
            serve = _serving(ready, model, micro_batch, trainer._get_per_token_logps_and_entropies)
            with swapped(trainer, _get_per_token_logps_and_entropies=serve, _metrics={mode(trainer): logged}):
                losses.append(self.stock.compute_loss(model, micro_batch))
        for name, values in logged.items():
            if name not in ("entropy", "kl") and not name.startswith(unlogged):  # Those are logged for the whole step.
                trainer._metrics[mode(trainer)][name] += values
        return torch.stack(losses).sum()


def _serving(scores: Scores, policy: nn.Module, batch: Batch, score: Callable[..., Any]) -> Callable[..., Any]:
    """A scoring method that answers for this batch with `scores`, and really scores whatever else a subclass asks."""
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)

    def serve(model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        return scores if model is policy and torch.equal(input_ids, ids) else score(model, input_ids, *args, **kwargs)

    return serve
