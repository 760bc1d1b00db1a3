"""The sentences of a verdict."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from maxent_grpo.metrics.names import find_metric, headline_metrics, metric_label
from maxent_grpo.report.conditions import differences
from maxent_grpo.report.decision import Change, Decision, Pairing
from maxent_grpo.report.formats import counted, figure, listed
from maxent_grpo.report.intervals import MIN_PROMPTS
from maxent_grpo.report.rows import Row
from maxent_grpo.report.scores import Arm
from maxent_grpo.report.temperature import TemperatureFinding
from maxent_grpo.runs.reading import Run

# Each finding as it is said of training, and of two rivals. It becomes a sentence once its conditions are added.
_FINDINGS = {
    "helped": ("training helped", "{arm} is ahead of {baseline}"),
    "hurt": ("training made the model worse", "{arm} is behind {baseline}"),
    "mixed": (
        "mixed: training helped on some measures and hurt on others",
        "mixed: {arm} is ahead of {baseline} on some measures and behind on others",
    ),
    "split": ("mixed: {gains}, but {losses}", "mixed: for {arm} against {baseline}, {gains}, but {losses}"),
    "flawed": ("mixed: {metric} rose, but {faults}", "mixed: {arm} leads {baseline} on {metric}, but {faults}"),
    "halted": ("{metric} was higher than at the start", "{arm} had a higher {metric} than {baseline}"),
    "noise": (
        "no clear change: every difference is within the noise",
        "the difference between {arm} and {baseline} is within the noise",
    ),
    "unclear": ("no clear change in {metric}", "the difference in {metric} between {arm} and {baseline} is not clear"),
    "tie": (
        "no change: the model gave the very same completions",
        "a tie: {arm} and {baseline} gave the same completions",
    ),
    "apart": (
        "the two evaluations cannot be compared on {metric}",
        "{arm} and {baseline} cannot be compared on {metric}",
    ),
}


def headline(
    kind: str,
    pairing: Pairing,
    decision: Decision,
    *,
    rivals: bool,
    faults: Sequence[str],
    temperature: TemperatureFinding | None,
    opening: str,
) -> str:
    """The finding of that kind, with whatever qualifies it. `opening` goes before it, as in "as of step 8, "."""
    template = opening + _FINDINGS[kind][rivals] + _qualifier(pairing, kind, temperature)
    finding = sentence(template).format(
        arm=pairing.arm.name,
        baseline=pairing.baseline.name,
        metric=metric_label(pairing.metric),
        faults=faults and listed(faults),
        gains=_phrase(decision.gains, "higher"),
        losses=_phrase(decision.losses, "lower"),
    )
    return f"{finding} {sentence(listed(faults))}" if faults and kind != "flawed" else finding


def _qualifier(pairing: Pairing, kind: str, temperature: TemperatureFinding | None) -> str:
    if kind == "helped" and temperature and temperature.explains_it:
        return ", but no more than a change of temperature gives"
    temperatures = [arm.conditions.sampling.get("temperature", 0) for arm in (pairing.arm, pairing.baseline)]
    if kind in ("helped", "hurt") and all(temperatures) and len(set(temperatures)) > 1:
        return f", sampled at T = {temperatures[0]:g} against {temperatures[1]:g}"
    return ""


def _phrase(changes: list[Change], word: str) -> str:
    """As in "pass@1 and pass@8 are lower on aime". Benchmarks are named where they show the change."""
    metrics_by_place: dict[str, list[str]] = {}
    for metric in dict.fromkeys(change.metric for change in changes):
        names = [change.benchmark for change in changes if change.metric == metric and change.benchmark]
        metrics_by_place.setdefault(f"on {listed(names)}" if names else "overall", []).append(metric_label(metric))
    return " and ".join(
        f"{listed(labels)} {'is' if len(labels) == 1 else 'are'} {word} {place}"
        for place, labels in metrics_by_place.items()
    )


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def detail(pairing: Pairing, rows: list[Row], as_of: str) -> str:
    sentences = [f"The verdict rests on {metric_label(pairing.metric)}{as_of}."]
    over_all = " over all prompts" if pairing.benchmarks else ""
    for direction, opening in ((1, "Higher"), (-1, "Lower"), (0, "Within the noise")):
        if labels := [row.label for row in rows if row.difference and row.direction == direction]:
            sentences.append(f"{opening}{over_all}: {', '.join(labels)}.")
    if compared := [(row.difference, row.value) for row in rows if row.difference]:
        paired, whole = compared[0]
        share = f"{paired.prompts:,} of the " if paired.prompts < whole.prompts else ""
        seeds = "one seed" if paired.seeds == 1 else f"{paired.seeds} seeds"
        sentences.append(f"Paired on {share}{counted(whole.prompts, 'evaluation prompt')} and {seeds}.")
        if paired.prompts < MIN_PROMPTS:
            sentences.append(f"Fewer than {MIN_PROMPTS} prompts cannot show a difference.")
    return " ".join(sentences)


def remarks(pairing: Pairing, decision: Decision, rows: list[Row], benchmarks: Mapping[str, list[Row]]) -> list[str]:
    notes, label = list[str](), metric_label(pairing.metric)
    if decision.outcome != "mixed" and (pairing.benchmarks or any(c.metric != pairing.metric for c in decision.losses)):
        phrases = [_phrase(decision.gains, "higher"), _phrase(decision.losses, "lower")]
        notes += [f"{phrase}." for phrase in phrases if phrase]
    for name, own in benchmarks.items():
        notes += [
            f"On {name}, {row.label} fell from {figure(row.baseline.mean)} to {figure(row.value.mean)}, which so few "
            "prompts or seeds cannot tell from noise."
            for row in own
            if row.metric == pairing.metric and row.difference and not row.direction and row.baseline
            if 0 <= row.value.mean < row.baseline.mean / 2
        ]
    if pairing.named and not find_metric(pairing.named, pairing.metrics):
        notes.append(f"verdict_metric names {pairing.named}, which was not measured, so {label} decides.")
    for obstacle in dict.fromkeys(row.obstacle for row in rows if row.obstacle):
        labels = [row.label for row in rows if row.obstacle == obstacle]
        notes.append(f"Not comparable: {listed(labels)}, because {obstacle}.")
    if sampled := differences(pairing.arm.conditions.sampling, pairing.baseline.conditions.sampling):
        notes.append(f"The two were sampled differently ({sampled}), so a difference may be the sampling's alone.")
    if pairing.looks > 1:
        notes.append(
            f"load_best_model_at_end chose the best of {pairing.looks} checkpoints on these same prompts, which "
            "flatters it. The intervals that decide are widened for that."
        )
    return notes + copies(pairing.arm)


def copies(arm: Arm) -> list[str]:
    scores = arm.seeds[0]
    if scores.rows > len(scores.prompts):
        return [f"The {scores.rows:,} rows are copies of {len(scores.prompts):,} prompts, and each prompt counts once."]
    if scores.rows > 1 and scores.conditions.text_is_all and len({prompt.text for prompt in scores.prompts}) == 1:
        return ["All rows have the same text, so the intervals say nothing of other prompts."]
    return []


def trend(run: Run) -> str:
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
