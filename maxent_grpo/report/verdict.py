"""Says in words and in a table whether one model is better than another, or whether that is noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from maxent_grpo.report.intervals import MIN_PROMPTS, Estimate
from maxent_grpo.report.scores import Arm, Scores, headline_metrics, metric_label
from maxent_grpo.runs.reading import Run

_TONES = {(True, False): "better", (False, True): "worse", (True, True): "mixed", (False, False): "noise"}
_TRAINING_HEADLINES = {
    "better": "Training helped.",
    "worse": "Training made the model worse.",
    "mixed": "Training helped on some measures and hurt on others.",
    "noise": "No clear change: every difference is within the noise.",
}
_RIVAL_HEADLINES = {
    "better": "{arm} is ahead of {baseline}.",
    "worse": "{arm} is behind {baseline}.",
    "mixed": "{arm} is ahead of {baseline} on some measures and behind on others.",
    "noise": "The difference between {arm} and {baseline} is within the noise.",
}


@dataclass(frozen=True)
class Row:
    """One metric of one arm, against the baseline."""

    metric: str
    baseline: Estimate | None
    value: Estimate
    difference: Estimate | None

    @property
    def label(self) -> str:
        return metric_label(self.metric)

    @property
    def direction(self) -> int:
        return self.difference.direction if self.difference else 0

    @property
    def reading(self) -> str:
        if self.difference is None:
            return "not paired"
        return {1: "higher", -1: "lower", 0: "within the noise"}[self.direction]


@dataclass(frozen=True)
class Verdict:
    """A finding, and the rows behind it: over all prompts, and for each benchmark if there are several."""

    tone: str  # better, worse, mixed, noise or unknown
    headline: str
    detail: str
    baseline: str = ""
    arm: str = ""
    rows: Sequence[Row] = ()
    benchmarks: dict[str, list[Row]] = field(default_factory=dict)


def judge_rival(arm: Arm, baseline: Arm) -> Verdict:
    """How a trained model does against another."""
    return _judge(arm, baseline, _RIVAL_HEADLINES)


def judge_training(trained: Arm, start: Arm) -> Verdict:
    """How a model does against itself before training."""
    return _judge(trained, start, _TRAINING_HEADLINES)


def judge_run(run: Run, evaluations: Sequence[Scores]) -> Verdict:
    """How a run's last evaluation does against its first, or else what its metrics show."""
    arms = [Arm("untrained" if scores.step == 0 else f"step {scores.step}", [scores]) for scores in evaluations]
    if len(arms) == 2:
        return judge_training(arms[1], arms[0])
    if not arms:
        return Verdict("unknown", "No evaluation to judge by.", _trend(run) or "The run has logged no reward yet.")
    detail = f"There is one, at step {evaluations[0].step}, so there is no before and after. {_trend(run)}"
    return Verdict("unknown", "Evaluated once.", detail.strip(), arm=arms[0].name, rows=_rows(arms[0], None, None))


def format_interval(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None or estimate.interval is None:
        return "n/a"
    return f"[{estimate.interval[0]:{sign}z.3f}, {estimate.interval[1]:{sign}z.3f}]"


def _judge(arm: Arm, baseline: Arm, headlines: dict[str, str]) -> Verdict:
    rows = _rows(arm, baseline, None)
    names = sorted(arm.benchmarks())
    benchmarks = {name: _rows(arm, baseline, name) for name in names} if len(names) > 1 else {}
    if any(row.difference for row in rows):
        tone = _TONES[any(row.direction > 0 for row in rows), any(row.direction < 0 for row in rows)]
        headline, detail = headlines[tone].format(arm=arm.name, baseline=baseline.name), _detail(rows)
    else:
        tone, headline = "unknown", f"{arm.name} and {baseline.name} cannot be compared."
        detail = "Their evaluations have no prompt and metric in common."
    return Verdict(tone, headline, detail, baseline.name, arm.name, rows, benchmarks)


def _rows(arm: Arm, baseline: Arm | None, benchmark: str | None) -> list[Row]:
    return [
        Row(
            metric,
            baseline.mean(metric, benchmark) if baseline else None,
            value,
            arm.minus(baseline, metric, benchmark) if baseline else None,
        )
        for metric in headline_metrics(arm.metrics())
        if (value := arm.mean(metric, benchmark))
    ]


def _detail(rows: list[Row]) -> str:
    sentences = []
    for direction, opening in ((1, "Higher"), (-1, "Lower"), (0, "Within the noise")):
        if labels := [row.label for row in rows if row.difference and row.direction == direction]:
            sentences.append(f"{opening}: {', '.join(labels)}.")
    paired, whole = next((row.difference, row.value) for row in rows if row.difference)
    share = f" of the {whole.prompts}" if paired.prompts < whole.prompts else ""
    seeds = "one seed" if paired.seeds == 1 else f"{paired.seeds} seeds"
    sentences.append(f"Paired on {paired.prompts}{share} evaluation prompt{'s' * (whole.prompts > 1)} and {seeds}.")
    if paired.prompts < MIN_PROMPTS:
        sentences.append(f"Fewer than {MIN_PROMPTS} prompts cannot show a difference.")
    return " ".join(sentences)


def _trend(run: Run) -> str:
    """What the logged means say, which is all there is without per-prompt results."""
    sentences = []
    _, rewards = run.series("reward")
    if len(rewards) > 1:
        part = max(1, len(rewards) // 10)
        sentences.append(f"The training reward went from {fmean(rewards[:part]):.3f} to {fmean(rewards[-part:]):.3f}.")
    logged = {key.removeprefix("eval_") for line in run.metrics.values() for key in line if key.startswith("eval_")}
    for metric in headline_metrics(logged):
        if len(values := run.series(f"eval_{metric}")[1]) > 1:
            sentences.append(f"Evaluation {metric_label(metric)} went from {values[0]:.3f} to {values[-1]:.3f}.")
    return " ".join(sentences)
