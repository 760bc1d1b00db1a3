"""Drive `Step.run` from transformers' loop, which calls one hook for each micro-batch and one after the optimizer."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import trl
from torch import Tensor, nn
from transformers import TrainerCallback

from maxent_grpo.config import GRPOConfig
from maxent_grpo.errors import UserError
from maxent_grpo.swapping import swapped
from maxent_grpo.training.batches import Batch, fitted
from maxent_grpo.training.path import FastPath
from maxent_grpo.training.step import SidePass, Step, Turn
from maxent_grpo.trl_adapter.live import TrlTrainer


class Events(TrainerCallback):
    def __init__(self, begin: Callable[[], None], step_end: Callable[[], None], end: Callable[[], None]) -> None:
        self.begin, self.step_end, self.end = begin, step_end, end

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.begin()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.step_end()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.end()


@dataclass
class TrlLoop:
    options: GRPOConfig
    trainer: TrlTrainer
    stock: TrlTrainer
    path: FastPath
    step: Step
    _loaded: list[Any] = field(default_factory=list)
    _turns: Iterator[Turn | SidePass | None] | None = None
    _turn: Turn | None = None

    def begin_step(self, loaded: list[Any]) -> None:
        """`loaded` are the data loader's batches for this step, one for each micro-batch."""
        self._loaded, self._turns = loaded, None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any) -> Tensor:
        trainer, started = self.trainer, time.perf_counter()
        if self._turns is None:
            model.train()
            if hasattr(trainer.optimizer, "train"):  # A schedule-free optimizer has other weights for evaluation.
                trainer.optimizer.train()
            self._turns = self.step.run([inputs, *self._loaded[1:]])
        loss = torch.zeros((), device=trainer.args.device)
        while isinstance(turn := next(self._turns), SidePass):
            loss = loss + self._run_aside(model, turn, num_items_in_batch)
        trainer._current_train_step_time += time.perf_counter() - started
        if turn is None:
            trainer._step += 1
            return loss
        # transformers calls `_prepare_inputs`, then `compute_loss` on its result, then the backward pass.
        with (
            swapped(self, _turn=turn),
            swapped(trainer, _prepare_inputs=lambda _: turn.batch),
            self.path.policy.backward_context(model) if self.path.policy else nullcontext(),
        ):
            return loss + self.stock.training_step(model, inputs, num_items_in_batch)

    def _run_aside(self, model: nn.Module, side: SidePass, num_items_in_batch: Any) -> Tensor:
        """transformers' own training step, which TRL does not count. DeepSpeed would step on `sync_gradients`."""
        trainer = self.trainer
        with (
            swapped(trainer, _prepare_inputs=lambda inputs: inputs, compute_loss=lambda *_, **__: side.loss(model)),
            swapped(trainer.accelerator.gradient_state, sync_gradients=False),
            self.path.policy.backward_context(model) if self.path.policy else nullcontext(),
        ):
            return super(trl.GRPOTrainer, trainer).training_step(model, {}, num_items_in_batch)

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._turn.loss(model, batch) if self._turn else self.step.loss_alone(model, batch)

    def end_step(self) -> None:
        if self._turns is None:
            raise UserError(f"{type(self.trainer).__name__}: an override of training_step must call super().")
        turns, self._turns = self._turns, None
        list(turns)

    def prepare_inputs(self, inputs: Any) -> Batch:
        """TRL fills `_buffered_inputs` from a new generation batch, and hands out the micro-batch at `_step`."""
        trainer, generation = self.trainer, self.step.generation
        before, generate = trainer._buffered_inputs, trainer._generate_and_score_completions
        with swapped(trainer, _generate_and_score_completions=lambda rows: generation.follow_edits(generate(rows))):
            batch = self.stock._prepare_inputs(inputs)
        if trainer.model.training and trainer._buffered_inputs:
            if trainer._buffered_inputs is not before and self.options.regroups_steps:
                trainer._buffered_inputs = generation.whole_groups_per_step(trainer._buffered_inputs)
                batch = trainer._buffered_inputs[trainer._step % len(trainer._buffered_inputs)]
            generation.attach_data(inputs)  # After a resume. The loader repeats the batch's data rows.
        return fitted(batch)

    def skip_unless_finite(self, model: nn.Module, grad_norm: Any) -> None:
        """transformers asks for the norm just before the optimizer steps."""
        controls = self.step.controls
        if self.trainer.is_deepspeed_enabled:  # It has taken the step already, or skipped it for the same reason.
            controls.gradient_is_finite = self.trainer.model_wrapped.was_step_applied()
            return
        norm = grad_norm.full_tensor() if hasattr(grad_norm, "full_tensor") else grad_norm
        controls.gradient_is_finite = math.isfinite(norm)
        # An optimizer passes over parameters without a gradient. A float16 scaler must see them, and skips too.
        if not controls.gradient_is_finite and self.trainer.accelerator.scaler is None:
            model.zero_grad(set_to_none=True)
