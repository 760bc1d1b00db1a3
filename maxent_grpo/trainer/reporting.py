"""The lowest layer: it records each generation batch and reports on the run, and changes nothing in training."""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback
from trl.trainer.utils import redact_secrets

from maxent_grpo.config import GRPOConfig
from maxent_grpo.metrics.diversity import diversity_metrics
from maxent_grpo.metrics.health import HealthMonitor
from maxent_grpo.rewards.answers import completion_text, final_answer, marked_answer
from maxent_grpo.rewards.equivalence import cluster_answers
from maxent_grpo.runs.tables import TrainedRow, group_table
from maxent_grpo.runs.writing import RunFiles
from maxent_grpo.swapping import swapped
from maxent_grpo.trainer.batches import Batch, loss_mask, unpadded
from maxent_grpo.trainer.rollout import Rollout, Row

logger = logging.getLogger(__name__)


@dataclass
class _Scored:
    """What passed through `_calculate_rewards`: this rank's rows, and the rewards of all ranks."""

    prompts: list[Any] = field(default_factory=list)
    completions: list[Any] = field(default_factory=list)
    rewards: Tensor = field(default_factory=torch.Tensor)


class _Events(TrainerCallback):
    def __init__(self, trainer: "ReportingTrainer") -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._begin_run()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._end_step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._end_run()


class ReportingTrainer(trl.GRPOTrainer):
    """Adds the record of whole groups, diversity metrics, health warnings and the files of a run folder.

    Attributes:
        options: this package's options. It is `args`, unless that is a plain `trl.GRPOConfig`.
        recipe: what is written to `recipe.yaml`. None means the options.
        finishes_run: whether `train()` marks the run as finished, or leaves that to `finish_run()`.
    """

    options: GRPOConfig
    ref_model: Any
    reward_funcs: list[Any]
    reward_processing_classes: list[Any]
    reward_weights: Tensor

    @functools.wraps(trl.GRPOTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "options" not in vars(self):
            self.options = GRPOConfig._reporting_only(self.args)
        self.recipe: dict[str, Any] | None = None
        self.finishes_run = True
        self._rollouts: dict[str, Rollout] = {}
        self._health = HealthMonitor()
        self._lines_logged = 0
        # First, so that the user's callbacks see the state that the step has left.
        self.callback_handler.callbacks.insert(0, _Events(self))

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @property
    def _files(self) -> RunFiles | None:
        return RunFiles(self.args.output_dir) if self.args.should_save else None

    def _warn(self, message: str) -> None:
        if self.accelerator.is_main_process:
            logger.warning(message)

    def _log_figures(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._metrics[self._mode][name].append(value)

    # One record for each generation batch

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        scored, calculate = _Scored(), self._calculate_rewards

        def keep_rewards(rows: Any, prompts: list[Any], completions: list[Any], *args: Any, **kwargs: Any) -> Tensor:
            scored.prompts, scored.completions = prompts, completions
            scored.rewards = calculate(rows, prompts, completions, *args, **kwargs)
            return scored.rewards

        # On the instance, so that it sees the rewards after any subclass has had its say.
        with swapped(self, _calculate_rewards=keep_rewards):
            batch = super()._generate_and_score_completions(inputs)
        self._rollouts[self._mode] = rollout = self._record(inputs, self._finish_rows(batch), scored)
        live = rollout.groups.live.tolist()
        groups = [zip(rollout.group(number), live[number], strict=True) for number in range(len(rollout))]
        self._log_figures(diversity_metrics([[row.tokens for row, is_live in rows if is_live] for rows in groups]))
        return batch

    def _finish_rows(self, batch: Batch) -> Batch:
        """A higher layer's last chance to change the batch's masks, in place, before they are recorded."""
        return batch

    @property
    def _counts_distinct(self) -> bool:
        return self._mode == "eval" or self.options.pays_rarity

    def _needs_answers(self) -> bool:
        return self._counts_distinct

    def _record(self, inputs: list[dict[str, Any]], batch: Batch, scored: _Scored) -> Rollout:
        size = self.num_generations if self._mode == "train" else self.num_generations_eval
        texts = [completion_text(completion) for completion in scored.completions]
        shown = redact_secrets(
            [[_shown(p), _shown(c)] for p, c in zip(scored.prompts, scored.completions, strict=True)]
        )
        tokens = unpadded(batch["completion_ids"], loss_mask(batch))
        rows = gather_object([Row(text[0], text[1], list(ids)) for text, ids in zip(shown, tokens, strict=True)])

        per_function = scored.rewards.cpu()
        totals = (per_function * self.reward_weights.cpu()).nansum(dim=1).where(~per_function.isnan().all(1), torch.nan)
        judges = [place for place, function in enumerate(self.reward_funcs) if _judges_correctness(function)]
        successes = (per_function[:, judges] >= 1).any(1) if judges else totals >= self.options.success_threshold
        for row, rewards, total, success in zip(rows, per_function.tolist(), totals, successes, strict=True):
            row.rewards, row.reward, row.success = rewards, total.item(), bool(success)
        if self._needs_answers():
            for row, answer in zip(rows, self._cluster(texts, inputs, size), strict=True):
                row.answer = answer
        advantages = self.accelerator.gather(batch["advantages"]).cpu().double()
        advantages = advantages.view(len(rows) // size, size, -1).mean(dim=2)
        return Rollout(rows, size, self.state.global_step, advantages)

    def _cluster(self, texts: list[str], inputs: list[dict[str, Any]], size: int) -> list[int]:
        """For every row of every rank, the first row of its group with the same answer."""
        # Reward functions are the user's objects, so these attributes are optional.
        task_key = next(filter(None, (getattr(func, "answer_key", None) for func in self.reward_funcs)), None)
        if task_key:
            answers = [task_key(text, row) for text, row in zip(texts, inputs, strict=True)]
        elif self._counts_distinct:  # A success must not count as a new answer merely by leaving it unmarked.
            graded = any(map(_judges_correctness, self.reward_funcs))
            answers = [(final_answer(text) if graded else marked_answer(text)) or text.strip() for text in texts]
        else:
            answers = [marked_answer(text) for text in texts]
        answers = gather_object(answers)
        # Comparing answers can time out, so one rank decides each group and all share its verdict.
        cluster: Callable[[list[Any]], list[int]] = _cluster_equal if task_key else cluster_answers
        starts = range(0, len(answers), size)[self.accelerator.process_index :: self.accelerator.num_processes]
        verdicts = sorted(gather_object([(start, cluster(answers[start : start + size])) for start in starts]))
        return [answer for _, group in verdicts for answer in group]

    # The run folder

    def _begin_run(self) -> None:
        if self.accelerator.is_main_process:
            logger.info("Method: %s", self.options.method_name())
        if files := self._files:
            step = self.state.global_step
            keep_lines = None if step else self._lines_logged
            files.rewind(step, evaluates_again=self.args.eval_on_start, keep_lines=keep_lines)
            files.write_recipe(self.recipe or self.options.to_recipe())
        self._write_status("running")

    def _end_step(self) -> None:
        if rollout := self._rollouts.get("train"):
            self._write_table(self._table_rows(rollout, range(len(rollout)), rollout.advantages))

    def _end_run(self) -> None:
        if self.finishes_run:
            self.finish_run()

    def finish_run(self) -> None:
        """Record in `run.json` that the run is complete."""
        self._write_status("finished")

    def _write_status(self, status: str) -> None:
        if files := self._files:
            files.write_status(self.options.method_name(), status, self.state.global_step, self.state.max_steps)

    def _table_rows(
        self, rollout: Rollout, groups: Iterable[int], weights: Tensor, q: Tensor | None = None
    ) -> list[list[TrainedRow]]:
        """The groups that no table holds yet. `weights` are advantages, or with `q` the listwise w."""
        fresh = sorted(set(groups) - rollout.reported)
        rollout.reported.update(fresh)
        return [
            [
                TrainedRow(row.prompt, row.completion, row.reward, weight, None, weight)
                if q is None
                else TrainedRow(row.prompt, row.completion, row.reward, None, q[number, place].item(), weight)
                for place, (row, weight) in enumerate(zip(rollout.group(number), weights[number].tolist(), strict=True))
            ]
            for number in (fresh if self.options.rich_log_completions else [])
        ]

    def _write_table(self, groups: list[list[TrainedRow]]) -> None:
        step, files = self.state.global_step, self._files
        if files and groups and (step - 1) % self.options.rich_log_completions_steps == 0:
            rows = [row for number, group in enumerate(groups) for row in group_table(step, number, group)]
            files.write_table(self.options.rich_log_completions_key, step, rows)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        event = self.state.log_history[-1]
        if "loss" in event:
            for warning in self._health.observe(event):
                self._warn(warning)
        if files := self._files:
            if not (files.folder / "recipe.yaml").exists():
                files.write_recipe(self.recipe or self.options.to_recipe())
            files.log(event)
            self._lines_logged += 1


def _judges_correctness(function: Any) -> bool:
    name = trl.trainer.utils.get_callable_name(function)
    return getattr(function, "is_correctness", name in ("accuracy", "accuracy_reward", "reasoning_accuracy_reward"))


def _cluster_equal(answers: list[str | None]) -> list[int]:
    return [place if answer is None else answers.index(answer) for place, answer in enumerate(answers)]


def _shown(text: Any) -> str:
    """A prompt or completion as text for people. A lone message needs no role."""
    if isinstance(text, str):
        return text
    contents = [message.get("content") or "" for message in text]
    contents = [c if isinstance(c, str) else "".join(part.get("text") or "" for part in c) for c in contents]
    if len(text) == 1:
        return contents[0]
    return "\n".join(f"{message['role']}: {content}" for message, content in zip(text, contents, strict=True))
