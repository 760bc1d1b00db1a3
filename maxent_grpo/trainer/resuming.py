"""Stop at a signal, and resume to the result that an unbroken run would have had."""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from safetensors.torch import load_file
from trl.trainer.utils import RepeatSampler

from maxent_grpo.core.controllers import ControllerState
from maxent_grpo.errors import UserError
from maxent_grpo.policies.embeddings import EmbeddingFedModel, load_trainable
from maxent_grpo.runs import checkpoints as files
from maxent_grpo.trainer.rollout import STALE
from maxent_grpo.trainer.saved_rollout import load_rollout
from maxent_grpo.trainer.saving import SavingTrainer

logger = logging.getLogger(__name__)

# Options with one of these words in their name have no bearing on the weights.
_BOOKKEEPING = {"output", "run", "resume", "save", "log", "logging", "report", "eval", "hub", "tqdm", "do", "wandb"}


class ResumingTrainer(SavingTrainer):
    """`stop_signal` is the number of the signal that stopped the last `train()`, or None."""

    stop_signal: int | None = None
    _received: int | None = None
    _sampler: Any = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self._find_checkpoint(resume_from_checkpoint) if resume_from_checkpoint else None
        self.stop_signal, self._received, self._draws = None, None, (0, 0)
        self._run_number += 1
        if rollout := self._rollouts.get("train"):  # TRL goes on with a half-used batch, and counts steps from 0.
            rollout.step = STALE
        with self._catching_signals():
            return super().train(checkpoint, *args, **kwargs)

    def _find_checkpoint(self, request: Any) -> str:
        if request is True:
            folder = files.latest_checkpoint(Path(self.args.output_dir), warn=self.accelerator.is_main_process)
            if folder is None:
                raise UserError(f"No valid checkpoint found in output directory ({self.args.output_dir}).")
        elif fault := files.damage(folder := Path(request)):
            raise UserError(f"Cannot resume from {folder}: {fault}. resume_from_checkpoint=True finds a whole one.")
        return str(folder)

    # Signals

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: Any) -> None:
            # Launchers pass a signal on to ranks that have had it already, so only a lone process counts a second.
            if number == signal.SIGINT and self._received and self.accelerator.num_processes == 1:
                raise KeyboardInterrupt
            self._received = self._received or number

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        received = max(gather_object([self._received or 0]))
        if received and not self.stop_signal and not self.control.should_training_stop:
            self.stop_signal = received
            self.control.should_save = self.control.should_training_stop = True
        if self.stop_signal:  # A scheduler's grace period may be too short for an evaluation.
            self.control.should_evaluate = False
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _end_run(self) -> None:
        if self.stop_signal is None:
            return super()._end_run()
        self._write_status("interrupted")
        self._warn(
            f"Stopped by {signal.Signals(self.stop_signal).name} after step {self.state.global_step}, and saved a "
            "checkpoint. To resume, run the same command with --resume_from_checkpoint true, or in Python call "
            "trainer.train(resume_from_checkpoint=True)."
        )

    # The data order

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self._sampler = super()._get_train_sampler(*args, **kwargs)
        return self._sampler

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epochs, batches = super()._init_training_state(*args, **kwargs)
        if isinstance(self._sampler, RepeatSampler):
            if not len(self._sampler):
                raise UserError(
                    f"The training set has {self._sampler.num_samples} rows, but one generation batch needs "
                    f"{self._sampler.batch_size} prompts. Add rows, or make the batch smaller."
                )
            # The sampler draws each epoch's order from one generator, and TRL does not save it.
            for _ in range(epochs):
                next(iter(self._sampler))
        return epochs, batches

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step < self.state.max_steps:
            return super()._run_epoch(*args, **kwargs)
        self._warn(f"This run has finished its {self.state.max_steps} steps, so there is nothing to train.")
        self.control.should_training_stop = True

    # Our state

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if isinstance(self._base_model, EmbeddingFedModel) and not self.is_fsdp_enabled:
            return load_trainable(self._base_model.policy, resume_from_checkpoint)
        return super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if isinstance(self._base_model, EmbeddingFedModel) and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            return self._load_from_checkpoint(self.state.best_model_checkpoint)
        return super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        self._buffered_inputs = None
        if (state := files.read_state(folder)) is None:
            return self._warn(
                f"{folder} is a plain TRL checkpoint: the controllers and the reference of maxent-grpo start fresh."
            )
        self._name_changes(state["options"])
        self._controls, self._run_number = ControllerState(**state["controllers"]), state["run_number"]
        if self.options.steers_beta:
            self.beta = self._controls.beta
        if not self.options.steers_tau:
            self._controls.tau = self.options.maxent_tau
        self._restore_reference(folder, state["reference_fingerprint"])
        if not self.args.ignore_data_skip:
            self._restore_rollout(folder, state)

    def _name_changes(self, before: dict[str, Any]) -> None:
        changes = [
            f"{name}: {before[name]} -> {value}"
            for name, value in (self.recipe or self.options.to_recipe()).items()
            if name in before and before[name] != value
            if name == "log_delta_clip" or _BOOKKEEPING.isdisjoint(name.split("_"))
        ]
        if changes:
            self._warn(f"Resuming with changed options: {'; '.join(changes)}.")

    def _restore_reference(self, folder: Path, fingerprint: float | None) -> None:
        if self._reference is None:
            return
        if (folder / files.REFERENCE_FILE).exists():
            averaged = self.options.maxent_reference_ema_enabled
            self._reference.load_state(self.model, load_file(folder / files.REFERENCE_FILE), averaged=averaged)
        elif fingerprint and not math.isclose(fingerprint, self._reference.fingerprint(self.model), rel_tol=1e-6):
            self._warn(
                "The frozen reference differs from the one that this run started with. To continue exactly, hand "
                "the trainer the run's initial model, not a checkpoint, or name it in reference_model_name_or_path."
            )

    def _restore_rollout(self, folder: Path, state: dict[str, Any]) -> None:
        same_layout = state["layout"] == self._layout
        self._step = state["micro_step"] if same_layout else self.state.global_step * self._layout[1]
        if not self._is_mid_cycle:
            self._buffered_inputs = []  # None would make TRL work `_step` out again, wrongly after a short last step.
        elif same_layout and (saved := load_rollout(folder, self.accelerator.process_index, self.accelerator.device)):
            self._rollouts["train"], self._buffered_inputs = saved
        else:
            self._warn("The half-used generation batch cannot be restored, so its prompts are sampled again.")
