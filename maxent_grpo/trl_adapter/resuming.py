"""Stop at a signal, and resume to the result that an unbroken run would have had."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl.trainer.utils import RepeatSampler

from maxent_grpo.errors import UserError
from maxent_grpo.policies.embeddings import EmbeddingFedModel, load_trainable
from maxent_grpo.policies.wrappers import base_model
from maxent_grpo.ranks import Ranks
from maxent_grpo.runs import checkpoints as files
from maxent_grpo.training.journal import Journal
from maxent_grpo.training.saved_state import SavedState
from maxent_grpo.training.signals import Signals
from maxent_grpo.trl_adapter.live import TrlTrainer


@dataclass
class TrlResuming:
    """`sampler` is the one that orders the training data."""

    trainer: TrlTrainer
    stock: TrlTrainer
    ranks: Ranks
    state: SavedState
    signals: Signals
    journal: Journal
    sampler: Any = None

    def train(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self._find_checkpoint(request) if request else None
        self.state.start_run()
        with self.signals.catching():
            return self.stock.train(checkpoint, *args, **kwargs)

    def _find_checkpoint(self, request: Any) -> str:
        if request is True:
            run = Path(str(self.trainer.args.output_dir))
            if (folder := files.latest_checkpoint(run, warn=self.ranks.is_main)) is None:
                raise UserError(f"No valid checkpoint found in output directory ({run}).")
        elif fault := files.damage(folder := Path(request)):
            raise UserError(f"Cannot resume from {folder}: {fault}. resume_from_checkpoint=True finds a whole one.")
        return str(folder)

    def stop_if_signalled(self) -> None:
        control = self.trainer.control
        if self.signals.must_stop(stops_anyway=control.should_training_stop):
            control.should_save = control.should_training_stop = True
        if self.signals.stopped_by:  # A scheduler's grace period may be too short for an evaluation.
            control.should_evaluate = False

    def note_interruption(self, number: int) -> None:
        state = self.trainer.state
        self.journal.write_status("interrupted", state.max_steps)
        self.ranks.warn(
            f"Stopped by {signal.Signals(number).name} after step {state.global_step}, and saved a "
            "checkpoint. To resume, run the same command with --resume_from_checkpoint true, or in Python call "
            "trainer.train(resume_from_checkpoint=True)."
        )

    def skip_epochs(self, epochs: int) -> None:
        """The sampler draws each epoch's order from one generator, and TRL does not save it."""
        if isinstance(self.sampler, RepeatSampler):
            if not len(self.sampler):
                raise UserError(
                    f"The training set has {self.sampler.num_samples} rows, but one generation batch needs "
                    f"{self.sampler.batch_size} prompts. Add rows, or make the batch smaller."
                )
            for _ in range(epochs):
                next(iter(self.sampler))

    def run_epoch(self, *args: Any, **kwargs: Any) -> None:
        state = self.trainer.state
        if state.global_step < state.max_steps:
            return self.stock._run_epoch(*args, **kwargs)
        self.ranks.warn(f"This run has finished its {state.max_steps} steps, so there is nothing to train.")
        self.trainer.control.should_training_stop = True

    def load_weights(self, folder: str, model: Any) -> None:
        if isinstance(inner := base_model(self.trainer.model), EmbeddingFedModel) and not self.trainer.is_fsdp_enabled:
            return load_trainable(inner.policy, folder)
        return self.stock._load_from_checkpoint(folder, model)

    def load_best_weights(self) -> None:
        trainer, is_sharded = self.trainer, self.trainer.is_fsdp_enabled or self.trainer.is_deepspeed_enabled
        if isinstance(base_model(trainer.model), EmbeddingFedModel) and not is_sharded:
            return trainer._load_from_checkpoint(str(trainer.state.best_model_checkpoint))
        return self.stock._load_best_model()

    def load_state(self, checkpoint: str) -> None:
        self.trainer._buffered_inputs = None
        if cycle := self.state.load(Path(checkpoint)):
            self.trainer._step, self.trainer._buffered_inputs = cycle
