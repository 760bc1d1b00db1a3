"""How far a run got, and what went wrong in it that a verdict must not pass over."""

from dataclasses import dataclass

from maxent_grpo.metrics.health import ENTROPY_COLLAPSE, MODE_COLLAPSE, episodes_of
from maxent_grpo.report.formats import counted, listed
from maxent_grpo.runs.lock import is_locked
from maxent_grpo.runs.reading import Run

MODES_COLLAPSED = "the modes collapsed"
_COLLAPSES = {ENTROPY_COLLAPSE: "entropy collapsed", MODE_COLLAPSE: MODES_COLLAPSED}
_MUST_BE_FINITE = ("loss", "grad_norm", "entropy", "kl")
_HALTS = {"failed": "failed", "interrupted": "was stopped"}


@dataclass(frozen=True)
class Standing:
    """One run's state, in words.

    Attributes:
        halt: how an unfinished run stands, as in "failed after step 12 of 24".
        faults: clauses such as "entropy collapsed", for what was wrong at the end or has spoilt a step.
        warnings: every warning, with its step.
    """

    progress: str
    halt: str | None
    failed: bool
    error: str | None
    faults: list[str]
    warnings: list[tuple[int, str]]


def standing_of(run: Run) -> Standing:
    episodes = episodes_of(run.metrics)
    warnings = [(episode.step, episode.message) for episode in episodes]
    faults = [_COLLAPSES[each.symptom] for each in episodes if each.symptom in _COLLAPSES and each.over_at is None]
    if spoilt := _not_finite(run):
        warnings.append(spoilt)
        faults.append("training met a NaN or an infinity")
    status = run.state.get("status", "finished")
    reached = step_of(run, max(run.last_step, run.state.get("step", 0)))
    if status == "finished":
        progress, halt = counted(run.last_step, "step"), None
    elif status in _HALTS:
        progress = halt = f"{_HALTS[status]} after {reached}"
    elif is_locked(run.path):
        progress, halt = f"unfinished ({status}), at {reached}", f"is still going, at {reached}"
    else:
        progress = f"unfinished ({status}), at {reached}, but no process here is writing it"
        halt = f"was killed or crashed at {reached}, unless it goes on elsewhere"
    return Standing(progress, halt, status == "failed", run.state.get("error"), faults, sorted(warnings))


def step_of(run: Run, step: int) -> str:
    """As in "step 8 of 24"."""
    planned = run.last_step if run.finished else run.state.get("max_steps")
    return f"step {step:,} of {planned:,}" if planned else f"step {step:,}"


def _not_finite(run: Run) -> tuple[int, str] | None:
    """The first step with a NaN or an infinity, and a warning. Under float16, the loss scaler tries such gradients."""
    watched = [key for key in _MUST_BE_FINITE if key != "grad_norm" or not run.options.get("fp16")]
    found = {step: bad for step, keys in run.not_finite.items() if (bad := [key for key in watched if key in keys])}
    steps, skipped = run.series("maxent/skipped_steps")
    if skipped and skipped[-1] and not run.options.get("fp16"):
        found.setdefault(next(step for step, count in zip(steps, skipped, strict=True) if count), ["the gradient"])
    if not found:
        return None
    first = min(found)
    harm = (
        f"Its guard skipped {counted(int(skipped[-1]), 'step')} in all."
        if skipped and skipped[-1]
        else "The weights may be spoilt from there on."
    )
    return first, f"Training met a NaN or an infinity in {listed(found[first])}. {harm} Lower learning_rate."
