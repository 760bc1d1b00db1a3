"""Keep the run folder up to date: its recipe, status, log and rollout tables. Warn when the run looks unhealthy."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from maxent_grpo.config import GRPOConfig
from maxent_grpo.metrics.health import HealthMonitor
from maxent_grpo.ranks import Ranks
from maxent_grpo.runs.tables import TrainedRow, group_table
from maxent_grpo.runs.writing import RunFiles
from maxent_grpo.training.ports import Live
from maxent_grpo.training.rollout import Rollout

logger = logging.getLogger(__name__)


@dataclass
class Journal:
    options: GRPOConfig
    live: Live
    ranks: Ranks
    _health: HealthMonitor = field(default_factory=HealthMonitor)
    _lines_logged: int = 0

    @property
    def files(self) -> RunFiles | None:
        """None on a rank that does not write."""
        return RunFiles(str(self.live.args.output_dir)) if self.live.args.should_save else None

    def begin(self, max_steps: int) -> None:
        if self.ranks.is_main:
            logger.info("Method: %s", self.options.method_name())
        if files := self.files:
            keep_lines = None if self.live.step else self._lines_logged
            files.rewind(self.live.step, evaluates_again=self.live.args.eval_on_start, keep_lines=keep_lines)
            files.write_recipe(self.live.recipe)
        self.write_status("running", max_steps)

    def write_status(self, status: str, max_steps: int) -> None:
        if files := self.files:
            files.write_status(self.options.method_name(), status, self.live.step, max_steps)

    def log(self, event: dict[str, Any]) -> None:
        for warning in self._health.observe(event) if "loss" in event else []:
            self.ranks.warn(warning)
        if files := self.files:
            if not (files.folder / "recipe.yaml").exists():
                files.write_recipe(self.live.recipe)
            files.log(event)
            self._lines_logged += 1

    def table_rows(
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

    def write_table(self, groups: list[list[TrainedRow]]) -> None:
        step, files = self.live.step, self.files
        if files and groups and (step - 1) % self.options.rich_log_completions_steps == 0:
            rows = [row for number, group in enumerate(groups) for row in group_table(step, number, group)]
            files.write_table(self.options.rich_log_completions_key, step, rows)
