"""Whether one model is better than another, or whether that is noise, and all that qualifies the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from maxent_grpo.metrics.health import collapsed_pcmd
from maxent_grpo.metrics.names import all_metrics, headline_metrics
from maxent_grpo.report import wording
from maxent_grpo.report.decision import Decision, Outcome, Pairing
from maxent_grpo.report.entrants import Entrant
from maxent_grpo.report.formats import listed
from maxent_grpo.report.rows import Row, own_rows, paired_rows
from maxent_grpo.report.scores import Arm
from maxent_grpo.report.standing import MODES_COLLAPSED, step_of
from maxent_grpo.report.temperature import Curve, TemperatureFinding, at_equal_accuracy

_TONES = {"helped": "better", "hurt": "worse", "mixed": "mixed", "unclear": "noise"}


@dataclass(frozen=True)
class Verdict:
    """A finding, and the rows behind it: over all prompts, and for each benchmark if there are several.

    Attributes:
        tone: better, worse, mixed, noise or unknown, for the colour.
        metric: the one that decided.
        step: of the evaluation that was judged; the earliest, if the seeds differ in it.
        notes: whatever qualifies the finding.
        between: pass@k at the k that `rows` leave out.
    """

    outcome: Outcome
    tone: str
    headline: str
    detail: str
    baseline: str = ""
    arm: str = ""
    metric: str | None = None
    step: int | None = None
    notes: Sequence[str] = ()
    rows: Sequence[Row] = ()
    between: Sequence[Row] = ()
    benchmarks: dict[str, list[Row]] = field(default_factory=dict)
    temperature: TemperatureFinding | None = None


def judge_rival(entrant: Entrant, baseline: Entrant, metric: str | None) -> Verdict:
    """How a trained model does against another. Each is named with its step unless both are of the same."""
    if entrant.end is None or baseline.end is None:
        headline, detail = f"{entrant.name} has no evaluation to compare.", " ".join(entrant.halts(by_name=True))
        return Verdict("unclear", "unknown", headline, detail, baseline.name, entrant.name, notes=entrant.mishaps)
    arm, other = (
        replace(end, name=own.name if entrant.end.name == baseline.end.name else f"{own.name} ({end.name})")
        for own, end in ((entrant, entrant.end), (baseline, baseline.end))
    )
    pairing = Pairing(arm, other, metric, max(entrant.looks, baseline.looks))
    finding = _temperature(entrant.end_curve, arm, baseline.end_curve, (arm.name, other.name))
    return _judge(pairing, entrant, baseline, finding)


def judge_training(entrant: Entrant, metric: str | None) -> Verdict:
    """How a model does against itself before training, or else what its metrics show."""
    if entrant.start is None or entrant.end is None:
        return _describe(entrant, metric)
    finding = _temperature(entrant.end_curve, entrant.end, entrant.start_curve, None)
    return _judge(Pairing(entrant.end, entrant.start, metric, entrant.looks), entrant, None, finding)


def judge_last_step(entrant: Entrant, metric: str | None) -> Verdict | None:
    """How the last step did, where the folder holds an earlier and better model."""
    if entrant.start is None or entrant.last is None:
        return None
    return _judge(Pairing(entrant.last, entrant.start, metric), entrant, None, None)


def _temperature(curve: Curve, main: Arm, baseline: Curve, rivals: tuple[str, str] | None) -> TemperatureFinding | None:
    return at_equal_accuracy(curve, main.conditions.sampling.get("temperature", 0.0), baseline, rivals)


def _describe(entrant: Entrant, metric: str | None) -> Verdict:
    """For an entrant with one evaluation or none."""
    end, trend = entrant.end, wording.trend(entrant.runs[0])
    finding = f"Evaluated once{f': {entrant.model}' if entrant.model else ''}." if end else "No evaluation to judge by."
    faults = [wording.sentence(listed(entrant.faults))] if entrant.faults else []
    headline = " ".join([*entrant.halts(by_name=False), finding, *faults])
    tone = "worse" if faults or entrant.has_failed else "unknown"
    if end is None:
        return Verdict("unclear", tone, headline, trend or "The run has logged no reward yet.", notes=entrant.mishaps)
    step, shown = end.seeds[0].step, headline_metrics(end.metrics, metric)
    detail = f"There is one evaluation{'' if entrant.model else f', at step {step}'}, so there is no before and after."
    return Verdict(
        "unclear",
        tone,
        headline,
        f"{detail} {trend}".strip(),
        arm=end.name,
        step=step,
        notes=entrant.mishaps + wording.copies(end),
        rows=own_rows(end, shown, None),
        between=own_rows(end, [key for key in all_metrics(end.metrics) if key not in shown], None),
        benchmarks={name: own_rows(end, shown, name) for name in sorted(end.benchmarks) if len(end.benchmarks) > 1},
    )


def _judge(
    pairing: Pairing, entrant: Entrant, rival: Entrant | None, temperature: TemperatureFinding | None
) -> Verdict:
    arm, baseline = pairing.arm, pairing.baseline
    shown = {*headline_metrics(arm.metrics), *headline_metrics(pairing.metrics, pairing.metric)}
    metrics = [key for key in all_metrics(arm.metrics) if key in shown]
    rows = paired_rows(pairing, metrics, None)
    sides = [entrant, rival] if rival else [entrant]
    halts = [halt for side in sides for halt in side.halts(by_name=rival is not None)]
    if not any(row.difference or row.obstacle for row in rows):
        headline = " ".join([*halts, f"{arm.name} and {baseline.name} cannot be compared."])
        detail = "Their evaluations have no prompt and metric in common."
        return Verdict("unclear", "unknown", headline, detail, baseline.name, arm.name, rows=rows)

    decision = pairing.decide()
    benchmarks = {name: paired_rows(pairing, metrics, name) for name in pairing.benchmarks}
    # A fault that the baseline shares is no reason to prefer it.
    faults = [fault for fault in entrant.faults if rival is None or fault not in rival.faults]
    if MODES_COLLAPSED not in faults and any(map(_shows_collapse, rows)):
        faults.append(MODES_COLLAPSED)
    failed = any(side.has_failed for side in sides)
    kind = _kind(pairing, decision, [*rows, *(row for own in benchmarks.values() for row in own)], bool(faults), failed)
    outcome: Outcome = "mixed" if kind in ("flawed", "halted") else decision.outcome

    run, step = entrant.histories[0].run, min(scores.step for scores in arm.seeds)
    as_of = f"as of {step_of(run, step)}"
    opening = f"{as_of}, " if rival is None and (halts or step < run.last_step) else ""
    finding = wording.headline(
        kind, pairing, decision, rivals=rival is not None, faults=faults, temperature=temperature, opening=opening
    )
    is_qualified = outcome == "helped" and bool(halts or (temperature and temperature.explains_it))
    return Verdict(
        outcome,
        "worse" if failed else "unknown" if kind == "apart" else "mixed" if is_qualified else _TONES[outcome],
        " ".join([*halts, finding]),
        wording.detail(pairing, rows, f", {as_of}" if step else ""),
        baseline.name,
        arm.name,
        metric=pairing.metric,
        step=step,
        notes=[note for side in sides for note in side.mishaps] + wording.remarks(pairing, decision, rows, benchmarks),
        rows=rows,
        between=paired_rows(pairing, [key for key in all_metrics(arm.metrics) if key not in shown], None),
        benchmarks=benchmarks,
        temperature=temperature,
    )


def _shows_collapse(row: Row) -> bool:
    """The evaluation may show what a short or coarse log of training does not."""
    if row.metric != "pcmd" or row.baseline is None:
        return False
    return row.direction < 0 and row.value.mean < collapsed_pcmd(row.baseline.mean)


def _kind(pairing: Pairing, decision: Decision, rows: list[Row], has_faults: bool, failed: bool) -> str:
    """Which of the findings in `wording` applies."""
    if decision.outcome == "helped":
        return "halted" if failed else "flawed" if has_faults else "helped"
    if decision.outcome == "mixed":
        return "split" if any(change.benchmark for change in decision.gains + decision.losses) else "mixed"
    if decision.outcome == "hurt":
        return "hurt"
    pairs = zip(pairing.arm.seeds, pairing.baseline.seeds, strict=True)
    if any(row.obstacle for row in rows) and all(a.fingerprint and a.fingerprint == b.fingerprint for a, b in pairs):
        return "tie"
    if not any(row.difference for row in rows if row.metric == pairing.metric):
        return "apart"
    return "unclear" if any(row.direction for row in rows) else "noise"
