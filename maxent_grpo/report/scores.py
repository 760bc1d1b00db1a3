"""Per-prompt results of saved evaluations, and their means and paired differences."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from maxent_grpo.metrics.evaluation import Entry, prompt_metrics
from maxent_grpo.metrics.names import is_share
from maxent_grpo.report.conditions import Conditions, conditions_of
from maxent_grpo.report.intervals import RISK, UNLIMITED, Estimate, estimate
from maxent_grpo.runs.evaluations import SavedEvaluation
from maxent_grpo.runs.reading import Run


class Prompt(NamedTuple):
    """Rows with the same key are copies of one prompt."""

    benchmark: str | None
    text: str
    problem: str | int  # tells equal texts apart where the policy is given more than the text


PerPrompt = dict[Prompt, dict[str, float]]


@dataclass(frozen=True)
class Scores:
    """One evaluation of one run. A prompt that the set repeats has the mean of its copies.

    Attributes:
        rows: the number of prompts with their copies.
        fingerprint: of the completions; empty if the file holds none.
    """

    step: int
    prompts: PerPrompt
    rows: int
    conditions: Conditions = field(default_factory=Conditions)
    seed: int | None = None
    fingerprint: str = ""
    saved: SavedEvaluation | None = None


@dataclass(frozen=True)
class Arm:
    """One side of a comparison: a model's evaluation under each seed."""

    name: str
    seeds: Sequence[Scores]

    @cached_property
    def metrics(self) -> set[str]:
        return set[str]().union(*(values for scores in self.seeds for values in scores.prompts.values()))

    @cached_property
    def benchmarks(self) -> set[str]:
        return {prompt.benchmark for scores in self.seeds for prompt in scores.prompts if prompt.benchmark}

    @property
    def conditions(self) -> Conditions:
        return self.seeds[0].conditions

    def mean(self, metric: str, benchmark: str | None = None) -> Estimate | None:
        limits = (0, 1) if is_share(metric) else (0, np.inf) if metric.startswith("distinct") else UNLIMITED
        return weighted_sum([Term(1, self, metric)], benchmark, limits)

    def minus(self, other: "Arm", metric: str, benchmark: str | None = None, risk: float = RISK) -> Estimate | None:
        """The difference of two arms from `paired`, on the prompts that both have; None if there are none."""
        terms = [Term(1, self, metric), Term(-1, other, metric)]
        return weighted_sum(terms, benchmark, (-1, 1) if is_share(metric) else UNLIMITED, risk)


class Term(NamedTuple):
    weight: float
    arm: Arm
    metric: str


def weighted_sum(
    terms: Sequence[Term], benchmark: str | None, limits: tuple[float, float], risk: float = RISK
) -> Estimate | None:
    """The sum of the terms, taken prompt by prompt and seed by seed. Their arms come from `paired`."""
    prompts = dict.fromkeys(p for scores in terms[0].arm.seeds for p in scores.prompts)
    chosen = [prompt for prompt in prompts if benchmark in (None, prompt.benchmark)]
    nothing: dict[str, float] = {}
    values = np.zeros((len(terms[0].arm.seeds), len(chosen)))
    for weight, arm, metric in terms:
        rows = [[scores.prompts.get(prompt, nothing).get(metric, np.nan) for prompt in chosen] for scores in arm.seeds]
        values += weight * np.array(rows)
    known = np.isfinite(values)
    return estimate(values[known.any(axis=1)][:, known.any(axis=0)], limits, risk) if known.any() else None


def paired(first: Arm, *others: Arm) -> list[Arm]:
    """The arms with the same seeds in the same order, and under the first one's prompts.

    Arms that have no seed in common are paired by position.
    """
    arms = [first, *others]
    by_seed = [{scores.seed: scores for scores in arm.seeds} for arm in arms]
    common = [seed for seed in by_seed[0] if all(seed in own for own in by_seed)]
    if common and all(len(own) == len(arm.seeds) for own, arm in zip(by_seed, arms, strict=True)):
        rows = [tuple(own[seed] for own in by_seed) for seed in common]
    else:
        rows = list(zip(*(arm.seeds for arm in arms), strict=False))
    return [Arm(arm.name, [_aligned(row[place], row[0]) for row in rows]) for place, arm in enumerate(arms)]


def read_scores(run: Run, saved: SavedEvaluation) -> Scores | None:
    """None if the file is damaged."""
    options = run.options | saved.header().get("options", {})
    conditions = conditions_of(options, run.metrics.get(saved.step, {}), saved.temperature)
    scores = scores_of(saved.entries(), saved.step, conditions)
    return replace(scores, seed=run.options.get("seed"), saved=saved) if scores.rows else None


def scores_of(entries: Iterable[Entry], step: int, conditions: Conditions) -> Scores:
    copies: dict[Prompt, list[dict[str, float]]] = defaultdict(list)
    seen: Counter[Prompt] = Counter()
    digest, has_text = hashlib.sha256(), False
    for entry in entries:
        copies[prompt_key(entry, conditions, seen)].append(prompt_metrics(entry))
        for completion in entry.get("completions", ()):
            digest.update(repr(completion["text"]).encode())
            has_text = True
    if len(copies) == 1:
        # A task of one prompt: its repeats are all that there is to draw an interval from.
        ((prompt, rows),) = copies.items()
        copies = {prompt._replace(problem=number): [row] for number, row in enumerate(rows)}
    prompts = {prompt: rows[0] if len(rows) == 1 else _mean_of(rows) for prompt, rows in copies.items()}
    return Scores(step, prompts, seen.total(), conditions, fingerprint=digest.hexdigest() if has_text else "")


def prompt_key(entry: Entry, conditions: Conditions, seen: Counter[Prompt]) -> Prompt:
    """Which prompt an entry is of. `seen` counts the texts of the entries before it, and now this one."""
    text = Prompt(entry["benchmark"], str(entry["prompt"]), "")
    seen[text] += 1
    problem = entry.get("problem") or ("" if conditions.text_is_all else seen[text])
    return text._replace(problem=problem) if problem else text


def _mean_of(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: fmean([row[key] for row in rows if key in row]) for key in set[str]().union(*rows)}


def _aligned(scores: Scores, target: Scores) -> Scores:
    """The results under the target's prompts. The same rows read differently under another system prompt."""
    same_rows = len(scores.prompts) == len(target.prompts) and scores.conditions.has_same_rows(target.conditions)
    if same_rows and scores.prompts.keys().isdisjoint(target.prompts):
        return replace(scores, prompts=dict(zip(target.prompts, scores.prompts.values(), strict=True)))
    return scores
