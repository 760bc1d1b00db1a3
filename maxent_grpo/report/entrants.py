"""The sides of a report: a run, or a recipe with a run for each seed, and the evaluations that speak for it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from maxent_grpo.report.scores import Arm, Scores, read_scores
from maxent_grpo.report.standing import Standing, standing_of
from maxent_grpo.report.temperature import Curve
from maxent_grpo.runs.evaluations import SavedEvaluation, best_step, evaluated_model, saved_evaluations
from maxent_grpo.runs.reading import Run


@dataclass(frozen=True)
class History:
    """A run's evaluations that a report rests on.

    Attributes:
        start: the first, unless it is the only one.
        end: that of the model that the folder holds.
        last: the last, if `load_best_model_at_end` kept an earlier model.
        looks: the number of evaluations of which `end` is the best; 1 if it is simply the last.
        misfiled: a step whose file holds the best model's samples in place of its own.
    """

    run: Run
    start: Scores | None
    end: Scores
    last: Scores | None
    looks: int
    misfiled: int | None = None

    def at_other_temperatures(self, main: Scores) -> dict[float, Scores]:
        others = [saved for saved in saved_evaluations(self.run) if saved.step == main.step and not saved.is_main]
        found = [main, *(read_scores(self.run, saved) for saved in others)]
        return {s.saved.temperature: s for s in found if s and s.saved and s.saved.temperature}


def history_of(run: Run) -> History | None:
    """None if the run has no readable evaluation."""
    mains = [saved for saved in saved_evaluations(run) if saved.is_main]
    if (last := _first_readable(run, reversed(mains))) is None:
        return None
    earlier = [saved for saved in mains if saved.step < last.step]
    start, looks = _first_readable(run, earlier), max(1, sum(saved.step > 0 for saved in mains))
    if best_step(run) is not None:
        best = _first_readable(run, (saved for saved in earlier if saved.step == best_step(run)))
        return History(run, start, best or last, last if best else None, looks)
    if run.finished and run.options.get("load_best_model_at_end") and evaluated_model(run) is None:
        # Without `best_step`, the best model's samples stand under the last step, and also under their own.
        candidates = (read_scores(run, saved) for saved in earlier if saved.step > 0)
        twin = next((scores for scores in candidates if scores and scores.fingerprint == last.fingerprint), None)
        return History(run, start, twin or last, None, looks, last.step if twin else None)
    return History(run, start, last, None, 1)


def _first_readable(run: Run, files: Iterable[SavedEvaluation]) -> Scores | None:
    return next(filter(None, (read_scores(run, saved) for saved in files)), None)


def model_label(run: Run, step: int, is_alone: bool = False) -> str:
    """What to call the model that was evaluated at a step. `is_alone` if it is the folder's only evaluation."""
    if (model := evaluated_model(run)) and is_alone:
        return model
    if step:
        return f"step {step:,}"
    source = run.options.get("model_name_or_path")
    was_trained = source and any(Path(source, name).is_file() for name in ("run.json", "trainer_state.json"))
    return source if source and was_trained and not model else "untrained"


@dataclass(frozen=True)
class Entrant:
    """What has one colour and one column of options."""

    name: str
    runs: Sequence[Run]

    @cached_property
    def histories(self) -> list[History]:
        """The runs that count. Beside finished seeds, an unfinished one is another model, and is left out."""
        evaluated = [history for run in self.runs if (history := history_of(run))]
        return [history for history in evaluated if history.run.finished] or evaluated

    @cached_property
    def standings(self) -> list[tuple[Run, Standing]]:
        return [(run, standing_of(run)) for run in self.runs]

    @cached_property
    def _counted(self) -> list[tuple[Run, Standing]]:
        paths = {history.run.path for history in self.histories}
        return [(run, standing) for run, standing in self.standings if run.path in paths or not paths]

    @property
    def has_failed(self) -> bool:
        return any(standing.failed for _, standing in self._counted)

    @property
    def faults(self) -> list[str]:
        return list(dict.fromkeys(fault for _, standing in self._counted for fault in standing.faults))

    def halts(self, by_name: bool) -> list[str]:
        """A sentence for each run that counts and has not finished."""
        by_name |= len(self.runs) > 1
        return [f"{run.name if by_name else 'The run'} {own.halt}." for run, own in self._counted if own.halt]

    @property
    def mishaps(self) -> list[str]:
        """Which runs are left out, and why runs failed."""
        counted, notes = {run.path for run, _ in self._counted}, []
        for run, standing in self.standings:
            if run.path not in counted:
                notes.append(f"{run.name} is left out: it {standing.halt or 'has no evaluation'}.")
            if standing.error:
                notes.append(f"The error of {run.name}: {standing.error}")
        return notes

    @cached_property
    def start(self) -> Arm | None:
        return self._arm(lambda history: history.start)

    @cached_property
    def end(self) -> Arm | None:
        return self._arm(lambda history: history.end)

    @cached_property
    def last(self) -> Arm | None:
        has_one = any(history.last for history in self.histories)
        return self._arm(lambda history: history.last or history.end) if has_one else None

    @property
    def looks(self) -> int:
        return max((history.looks for history in self.histories), default=1)

    @cached_property
    def start_curve(self) -> Curve:
        return self._curve(self.start)

    @cached_property
    def end_curve(self) -> Curve:
        return self._curve(self.end)

    @property
    def model(self) -> str | None:
        """The model that an `eval` folder scored."""
        return evaluated_model(self.runs[0])

    def holds(self, arm: Arm) -> bool:
        """Whether the arm, under whatever name, is the model that the folders hold."""
        return self.end is not None and arm.seeds is self.end.seeds

    def _arm(self, pick: Callable[[History], Scores | None]) -> Arm | None:
        picked = [scores for history in self.histories if (scores := pick(history))]
        if not picked or len(picked) < len(self.histories):
            return None
        first, steps = self.histories[0], sorted({scores.step for scores in picked})
        name = model_label(first.run, steps[0], is_alone=first.start is None)
        return Arm(name if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}", picked)

    def _curve(self, arm: Arm | None) -> Curve:
        if arm is None:
            return {}
        seeds = [history.at_other_temperatures(main) for history, main in zip(self.histories, arm.seeds, strict=True)]
        shared = sorted(set(seeds[0]).intersection(*seeds))
        return {temperature: replace(arm, seeds=[own[temperature] for own in seeds]) for temperature in shared}
