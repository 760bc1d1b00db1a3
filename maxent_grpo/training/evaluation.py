"""Evaluation in which each prompt counts exactly once, and which leaves training as it found it."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Protocol

import numpy as np
import torch
from transformers import set_seed

from maxent_grpo.config import GRPOConfig
from maxent_grpo.errors import UserError
from maxent_grpo.metrics.evaluation import Entry, evaluation_metrics, valid_answers
from maxent_grpo.metrics.modes import mode_counts
from maxent_grpo.ranks import Ranks
from maxent_grpo.training.journal import Journal
from maxent_grpo.training.ports import DataRow, Live
from maxent_grpo.training.recorder import Recorder
from maxent_grpo.training.rollout import Row

_BENCHMARK_COLUMNS = ("benchmark", "benchmark_id", "eval_benchmark_id")
_PER_TOKEN_METRICS = ("entropy", "kl")


@dataclass
class Chunk:
    """Prompts that are sampled together, and what came of them.

    `first` is the number of prompts before them, `local_rows` this rank's share of their repeats.
    """

    set_name: str | None
    prompts: list[DataRow]
    first: int
    local_rows: list[DataRow]
    groups: list[list[Row]] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)


class Predicting(Protocol):
    """TRL's side of one evaluation."""

    def decoding(self, temperature: float | None) -> AbstractContextManager[None]:
        """Sample at this temperature. None is that of training, and 0 takes one greedy row for each prompt."""

    def predict(self, chunks: list[Chunk], done: Callable[[Chunk, dict[str, float]], None]) -> None:
        """Run each chunk through TRL's prediction step, and hand `done` what that logged."""


@dataclass
class Evaluator:
    options: GRPOConfig
    live: Live
    ranks: Ranks
    recorder: Recorder
    journal: Journal

    def evaluate(
        self, sets: dict[str | None, Iterable[DataRow]], prefix: str, loop: Predicting
    ) -> tuple[dict[str, float], int]:
        """The metrics, and the number of prompts."""
        only_greedy = self.options.eval_greedy_only_enabled
        sampled = [] if only_greedy else self._sample(sets, loop, self.options.eval_temperature)
        greedy = self._sample(sets, loop, 0.0) if only_greedy or self.options.greedy_eval_enabled else []
        entries = _entries(sampled, greedy)
        if files := self.journal.files:
            files.write_evaluation(prefix, self.live.step, entries)
        figures = self._pooled(sampled or greedy) | evaluation_metrics(entries)
        return {f"{prefix}_{name}": value for name, value in figures.items()}, len(entries)

    def _sample(
        self, sets: dict[str | None, Iterable[DataRow]], loop: Predicting, temperature: float | None
    ) -> list[Chunk]:
        def keep(chunk: Chunk, figures: dict[str, float]) -> None:
            chunk.groups, chunk.figures = (
                list(map(self.recorder.latest[False].group, range(len(chunk.prompts)))),
                figures,
            )

        with loop.decoding(temperature):
            if not (chunks := list(self._chunks(sets))):
                raise UserError("The evaluation set has no rows.")
            loop.predict(chunks, keep)
        return chunks

    def _chunks(self, sets: dict[str | None, Iterable[DataRow]]) -> Iterator[Chunk]:
        """Whole groups, split evenly over the ranks. Repeats of the last prompt fill a gap, and are not counted."""
        size, ranks, rank = self.live.group_size, self.ranks.count, self.ranks.index
        unit = ranks // math.gcd(size, ranks)
        count = max(unit, self.live.args.per_device_eval_batch_size * ranks // size // unit * unit)
        first = 0
        for name, dataset in sets.items():
            rows = list(dataset)
            for start in range(0, len(rows), count):
                prompts = rows[start : start + count]
                repeats = [row for row in prompts + prompts[-1:] * (-len(prompts) % unit) for _ in range(size)]
                share = len(repeats) // ranks
                yield Chunk(name, prompts, first + start, repeats[rank * share : (rank + 1) * share])
            first += len(rows)

    def _pooled(self, chunks: list[Chunk]) -> dict[str, float]:
        """TRL's figures over the whole set. It would give a short last batch the weight of a full one."""
        measured = defaultdict(list)
        for chunk in chunks:
            tokens = max(1, sum(len(row.tokens) for group in chunk.groups for row in group))
            for name, value in chunk.figures.items():
                if not math.isnan(value):
                    measured[name].append((value, tokens if name in _PER_TOKEN_METRICS else len(chunk.prompts)))
            if chunk.set_name is not None:
                measured[f"{chunk.set_name}_loss"].append((chunk.figures["loss"], len(chunk.prompts)))
        figures = {name: _pool(name, pairs) for name, pairs in measured.items()}
        rows = [row for chunk in chunks for group in chunk.groups for row in group]
        figures["reward_std"] = _std(torch.tensor([row.reward for row in rows], dtype=torch.float64))
        columns = torch.tensor([row.rewards for row in rows], dtype=torch.float64).T
        for (_, name, _), column in zip(self.live.rewards, columns, strict=True):
            figures |= {f"rewards/{name}/mean": column.nanmean().item(), f"rewards/{name}/std": _std(column)}
        return {"loss": math.nan} | {name: value for name, value in figures.items() if not math.isnan(value)}


def _std(values: torch.Tensor) -> float:
    scored = values[~values.isnan()]
    return scored.std().item() if len(scored) > 1 else math.nan


def _pool(name: str, pairs: list[tuple[float, int]]) -> float:
    values, weights = zip(*pairs, strict=True)
    words = name.replace("/", "_").split("_")
    if name.startswith("rewards/") or not {"min", "max", "count"} & set(words):
        return fmean(values, weights)
    return min(values) if "min" in words else max(values) if "max" in words else sum(values)


def _entries(sampled: list[Chunk], greedy: list[Chunk]) -> list[Entry]:
    """One entry for each prompt, in the order of the data."""
    prompts = [(chunk.set_name, prompt) for chunk in sampled or greedy for prompt in chunk.prompts]
    groups = [group for chunk in sampled for group in chunk.groups] or [[] for _ in prompts]
    best: list[Row | None] = [group[0] for chunk in greedy for group in chunk.groups] or [None for _ in prompts]
    return [
        _entry(index, name, prompt, group, row)
        for index, ((name, prompt), group, row) in enumerate(zip(prompts, groups, best, strict=True))
    ]


def _entry(index: int, set_name: str | None, data: DataRow, group: list[Row], greedy: Row | None) -> Entry:
    names = [set_name, *(data.get(column) for column in _BENCHMARK_COLUMNS)]
    shown = group or ([greedy] if greedy else [])
    rewards = [row.reward for row in shown if not math.isnan(row.reward)]
    counts = mode_counts(row.mode for row in group)
    return {
        "index": index,
        "benchmark": next((str(name) for name in names if name not in (None, "")), None),
        "prompt": shown[0].prompt,
        "samples": len(group),
        "successes": sum(row.success for row in group),
        "distinct": len(counts),
        "mode_counts": counts,
        "num_valid_answers": valid_answers(data),
        "reward": fmean(rewards) if rewards else None,
        "greedy_success": greedy.success if greedy else None,
        "greedy_reward": greedy.reward if greedy and not math.isnan(greedy.reward) else None,
        "completions": [
            {"text": row.completion, "reward": row.reward, "success": row.success, "mode": row.mode} for row in shown
        ],
    }


@contextmanager
def own_random_stream(seed: int) -> Iterator[None]:
    """Start from `seed`, and leave Python's, NumPy's and torch's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    device = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if device else []
    with torch.random.fork_rng(devices, device_type=device.type if device else "cpu"):
        set_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
