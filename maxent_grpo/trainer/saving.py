"""Save models and checkpoints. A checkpoint is built in a hidden folder and appears only once it is complete."""

import copy
import shutil
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.utils import gather_object, send_to_device
from safetensors import SafetensorError
from safetensors.torch import save_file

from maxent_grpo.config.options import Options
from maxent_grpo.errors import RunError
from maxent_grpo.policies.embeddings import TRAINABLE_FILE, EmbeddingFedModel
from maxent_grpo.runs import checkpoints as files
from maxent_grpo.swapping import swapped
from maxent_grpo.trainer.saved_rollout import save_rollout
from maxent_grpo.trainer.steps import StepTrainer

_LAYOUT = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "num_iterations",
    "num_generations",
    "world_size",
)


class SavingTrainer(StepTrainer):
    @property
    def _layout(self) -> list[int]:
        """A stored generation batch fits only a run in which all of these are the same."""
        return [getattr(self.args, name) for name in _LAYOUT]

    @property
    def _is_mid_cycle(self) -> bool:
        return self._step % (self.args.steps_per_generation * self.num_iterations) != 0

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not _internal_call:
            with swapped(self.args, output_dir=output_dir or self.args.output_dir):
                Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
                self.create_model_card()
        super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        model, folder = self._base_model, Path(output_dir or self.args.output_dir)
        if not isinstance(model, EmbeddingFedModel):
            with swapped(self, args=_plain_arguments(self.args)):
                super()._save(output_dir, state_dict)
        elif self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            save_file(model.trainable_state(state_dict), folder / TRAINABLE_FILE)
            self.processing_class.save_pretrained(folder)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run = Path(self._get_output_dir(trial=trial))
        final = run / f"checkpoint-{self.state.global_step}"
        staged = run / files.STAGING / final.name
        try:
            if self.args.should_save:
                shutil.rmtree(staged.parent, ignore_errors=True)
            self.accelerator.wait_for_everyone()
            self._stage(model, trial, staged, final)
            if self.args.should_save:
                files.publish(staged, final)
        except (OSError, SafetensorError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError.
            free = shutil.disk_usage(run).free / 1e9
            shutil.rmtree(staged.parent, ignore_errors=True)
            last = files.latest_checkpoint(run, warn=False)
            remedy = f"{last} is intact: make room, then resume." if last else "There is no earlier checkpoint."
            raise RunError(
                f"Could not save {final}: {error}. The disk may be full ({free:.1f} GB of space was left). {remedy}"
            ) from error
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(final))
        if self.args.should_save:
            files.rotate(run, self.args.save_total_limit, {final, Path(self.state.best_model_checkpoint or final)})

    def _stage(self, model: Any, trial: Any, staged: Path, final: Path) -> None:
        with (
            swapped(self, _get_output_dir=lambda trial: str(staged.parent)),
            swapped(self.args, push_to_hub=False, save_total_limit=None),
        ):
            super()._save_checkpoint(model, trial)
        if self.state.best_model_checkpoint == str(staged):
            self.state.best_model_checkpoint = str(final)
            if self.args.should_save:
                self.state.save_to_json(staged / "trainer_state.json")
        state = {
            "controllers": asdict(self._controls) | {"beta": self.beta},
            "run_number": self._run_number,
            "micro_step": self._step,
            "layout": self._layout,
            "options": self.recipe or self.options.to_recipe(),
            "reference_fingerprint": self._stage_reference(staged),
        }
        if self._is_mid_cycle and not self.args.save_only_model:
            self._stage_rollout(staged)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            files.write_state(staged, state)

    def _stage_reference(self, staged: Path) -> float | None:
        """Store a reference that moves or is small. A frozen second model is built again, so only identify it."""
        moves = self.options.maxent_reference_ema_enabled or self.args.sync_ref_model
        if self._reference is None or self.args.save_only_model:
            return None
        if self._reference.model is not None and not moves:
            return self._reference.fingerprint(self.model)
        tensors = self._reference.state(self.model, keep=self.args.should_save)
        if self.args.should_save:
            save_file(tensors, staged / files.REFERENCE_FILE)
        return None

    def _stage_rollout(self, staged: Path) -> None:
        by_rank = gather_object([send_to_device(self._buffered_inputs, torch.device("cpu"))])
        if self.args.should_save:
            try:
                save_rollout(staged, self._rollouts["train"], by_rank)
            except TypeError as error:
                self._warn(f"The half-used generation batch is not in this checkpoint, because {error}.")


def _plain_arguments(args: Any) -> trl.GRPOConfig:
    """What transformers pickles into `training_args.bin`: TRL's options alone, and no token."""
    ours = {option.name for option in fields(Options)}
    plain = copy.copy(args)
    if isinstance(args, Options):
        plain.__class__ = trl.GRPOConfig
    plain.__dict__ = {name: value for name, value in vars(args).items() if name not in ours} | {"hub_token": None}
    if isinstance(args.model_init_kwargs, dict):
        plain.model_init_kwargs = {key: value for key, value in args.model_init_kwargs.items() if key != "token"}
    return plain
