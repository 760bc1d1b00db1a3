"""Per-prompt results of saved evaluations, and their means and paired differences."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maxent_grpo.metrics.evaluation import prompt_metrics
from maxent_grpo.report.intervals import Estimate, estimate
from maxent_grpo.runs.reading import Run, is_number, read_json

_SHARE = re.compile(r"(greedy/)?(pass|mean|coverage)_at_")
_DATA_OPTION = re.compile(r"(eval_)?dataset_|task_|seed$")


class Prompt(NamedTuple):
    benchmark: str | None
    text: str
    occurrence: int  # a set may hold the same text twice


PerPrompt = dict[Prompt, dict[str, float]]


@dataclass(frozen=True)
class Scores:
    """One evaluation of one run."""

    step: int
    prompts: PerPrompt
    source: Mapping[str, Any]  # the options that chose the prompts


@dataclass(frozen=True)
class Arm:
    """One side of a comparison: a model's evaluation under each seed. Arms are paired by position."""

    name: str
    seeds: Sequence[Scores]

    def metrics(self) -> set[str]:
        return {key for scores in self.seeds for values in scores.prompts.values() for key in values}

    def benchmarks(self) -> set[str]:
        return {prompt.benchmark for scores in self.seeds for prompt in scores.prompts if prompt.benchmark}

    def mean(self, metric: str, benchmark: str | None = None) -> Estimate | None:
        rows = [_column(scores.prompts, metric, benchmark) for scores in self.seeds]
        return _estimate(rows, (0, 1) if _SHARE.match(metric) else (-np.inf, np.inf))

    def minus(self, other: "Arm", metric: str, benchmark: str | None = None) -> Estimate | None:
        """The paired difference, on the prompts that both were evaluated on; None if there are none."""
        rows = []
        for ours, theirs in zip(self.seeds, other.seeds, strict=True):
            left, right = _column(ours.prompts, metric, benchmark), _column(_aligned(theirs, ours), metric, benchmark)
            rows.append({prompt: value - right[prompt] for prompt, value in left.items() if prompt in right})
        return _estimate(rows, (-1, 1) if _SHARE.match(metric) else (-np.inf, np.inf))


def first_and_last(run: Run) -> list[Scores]:
    """A run's earliest and latest readable evaluation: two, one or none."""
    files = run.step_files("evaluations")
    ends: dict[int, Scores] = {}
    for order in (files, files[::-1]):
        for step, path in order:
            if entries := read_json(path).get("prompts"):
                ends[step] = _scores(step, entries, run)
                break
    return list(ends.values())


def pass_at_ks(metrics: set[str]) -> list[int]:
    return sorted(int(match[1]) for key in metrics if (match := re.fullmatch(r"pass_at_(\d+)", key)))


def headline_metrics(metrics: set[str]) -> list[str]:
    """The metrics that a table shows, in order. mean@n equals pass@1, and the plot has the k in between."""
    ks = pass_at_ks(metrics)
    passes = [f"pass_at_{k}" for k in sorted({*ks[:1], *ks[-1:]})]
    answers = [key for kind in ("distinct", "coverage") for key in sorted(metrics) if key.startswith(f"{kind}_at_")]
    return passes + answers + [key for key in ("reward", "greedy/pass_at_1", "greedy/reward") if key in metrics]


def metric_label(metric: str) -> str:
    return metric.replace("_at_", "@").replace("/", " ")


def _scores(step: int, entries: list[dict[str, Any]], run: Run) -> Scores:
    seen: Counter[tuple[str | None, str]] = Counter()
    prompts: PerPrompt = {}
    for entry in entries:
        identity = (entry["benchmark"], str(entry["prompt"]))
        values = {key: value for key, value in prompt_metrics(entry).items() if is_number(value)}
        prompts[Prompt(*identity, seen[identity])] = values
        seen[identity] += 1
    return Scores(step, prompts, {key: value for key, value in run.options.items() if _DATA_OPTION.match(key)})


def _aligned(scores: Scores, target: Scores) -> PerPrompt:
    """The results under the target's prompts. The same rows read differently under another system prompt."""
    same_rows = scores.source == target.source and len(scores.prompts) == len(target.prompts)
    names_data = scores.source.get("dataset_name") or scores.source.get("eval_dataset_name")
    if same_rows and names_data and scores.prompts.keys().isdisjoint(target.prompts):
        return dict(zip(target.prompts, scores.prompts.values(), strict=True))
    return scores.prompts


def _column(prompts: PerPrompt, metric: str, benchmark: str | None) -> dict[Prompt, float]:
    return {
        prompt: values[metric]
        for prompt, values in prompts.items()
        if metric in values and benchmark in (None, prompt.benchmark)
    }


def _estimate(rows: list[dict[Prompt, float]], limits: tuple[float, float]) -> Estimate | None:
    rows = [row for row in rows if row]
    if not rows:
        return None
    prompts = dict.fromkeys(prompt for row in rows for prompt in row)
    return estimate(np.array([[row.get(prompt, np.nan) for prompt in prompts] for row in rows], dtype=float), limits)
