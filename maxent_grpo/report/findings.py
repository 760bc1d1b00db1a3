"""Everything that a report says about its entrants, whatever form it is then written in."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from maxent_grpo.errors import not_a_choice
from maxent_grpo.metrics.names import all_metrics, find_metric, headline_metrics, metric_label
from maxent_grpo.report.decision import Outcome
from maxent_grpo.report.entrants import Entrant
from maxent_grpo.report.scores import Arm
from maxent_grpo.report.verdict import Verdict, judge_last_step, judge_rival, judge_training
from maxent_grpo.runs.reading import Run

_MOST_NAMES_IN_TITLE = 3


class Findings:
    """Each entrant against its own start, and against the first that was evaluated.

    Args:
        runs: each entrant's runs, one for each seed.
        metric: decides the verdicts in place of the runs' `verdict_metric`.
    """

    def __init__(self, runs: Mapping[str, Sequence[Run]], metric: str | None = None) -> None:
        self.entrants = [Entrant(name, own) for name, own in runs.items() if own]
        self.evaluated = [entrant for entrant in self.entrants if entrant.end]
        self.metrics = set[str]().union(*(entrant.end.metrics for entrant in self.entrants if entrant.end))
        if metric and self.metrics and not find_metric(metric, self.metrics):
            raise not_a_choice("--metric", metric, map(metric_label, all_metrics(self.metrics)))
        named = next(filter(None, (entrant.runs[0].options.get("verdict_metric") for entrant in self.entrants)), None)
        self.metric = metric or named
        self.headline_metrics = headline_metrics(self.metrics, self.metric)
        beforehand = find_metric(named or "pass@1", self.metrics)
        self._chosen_now = metric is not None and find_metric(metric, self.metrics) != beforehand

    @property
    def title(self) -> str:
        names = [entrant.name for entrant in self.entrants]
        kind = "arms" if self.seeds > 1 else "runs"
        return " vs ".join(names) if len(names) <= _MOST_NAMES_IN_TITLE else f"{len(names)} {kind}"

    @property
    def seeds(self) -> int:
        return max((len(entrant.histories) for entrant in self.evaluated), default=1)

    @cached_property
    def own(self) -> dict[str, Verdict]:
        return {entrant.name: judge_training(entrant, self.metric) for entrant in self.entrants}

    @cached_property
    def last_steps(self) -> dict[str, Verdict]:
        verdicts = {entrant.name: judge_last_step(entrant, self.metric) for entrant in self.entrants}
        return {name: verdict for name, verdict in verdicts.items() if verdict}

    @cached_property
    def rivals(self) -> dict[str, Verdict]:
        if not self.evaluated:
            return {}
        first = self.evaluated[0]
        return {each.name: judge_rival(each, first, self.metric) for each in self.entrants if each is not first}

    @property
    def verdicts(self) -> list[Verdict]:
        """Those that answer the report's question."""
        return list((self.rivals or self.own).values())

    @property
    def outcome(self) -> Outcome:
        """That of the one verdict. Of several, what the clear ones agree on, or else mixed."""
        clear: set[Outcome] = {verdict.outcome for verdict in self.verdicts if verdict.outcome != "unclear"}
        return "mixed" if len(clear) > 1 else next(iter(clear), "unclear")

    @cached_property
    def starts(self) -> list[tuple[Arm, Entrant]]:
        """One start for each set of entrants that began with the same results, with the first of them."""
        sharing: list[tuple[Arm, list[Entrant]]] = []
        for entrant in self.evaluated:
            if start := entrant.start:
                if same := next((members for arm, members in sharing if _same_results(arm, start)), None):
                    same.append(entrant)
                else:
                    sharing.append((start, [entrant]))
        if len(sharing) == 1:
            return [(start, members[0]) for start, members in sharing]
        labels = [f"{first.name} and {len(rest)} more" if rest else first.name for _, (first, *rest) in sharing]
        return [
            (Arm(f"{start.name} ({label})", start.seeds), members[0])
            for label, (start, members) in zip(labels, sharing, strict=True)
        ]

    @cached_property
    def ends(self) -> list[tuple[Arm, Entrant]]:
        """Each entrant's model, and its last step if that is another. They are named with steps where those differ."""
        ends = [(arm, entrant) for entrant in self.evaluated for arm in (entrant.end, entrant.last) if arm]
        if len(self.entrants) == 1 and self.seeds == 1:
            return ends
        alike = len({arm.name for arm, _ in ends}) == 1
        return [(Arm(each.name if alike else f"{each.name} ({arm.name})", arm.seeds), each) for arm, each in ends]

    @property
    def warnings(self) -> list[tuple[str, int, str]]:
        """The run, the step and the message of each warning about a run's health."""
        standings = [pair for entrant in self.entrants for pair in entrant.standings]
        return [(run.name, step, message) for run, standing in standings for step, message in standing.warnings]

    @property
    def best_of_many(self) -> str | None:
        if len(self.evaluated) < 3:
            return None
        return (
            f"The best of {len(self.evaluated)} arms looks better than it is, because luck helps to pick it, and these "
            "intervals do not allow for that. Confirm it on fresh seeds and prompts before you quote it."
        )

    @property
    def caveats(self) -> list[str]:
        """What the intervals do and do not say."""
        if not self.evaluated:
            return ["With an evaluation set, the verdict compares the model before and after."]
        caveats = [
            "With one seed, the intervals carry only the variation between prompts: another seed may reverse a "
            "difference that looks clear here. The compare command measures that."
            if self.seeds == 1
            else f"The intervals carry the variation between prompts and between the {self.seeds} seeds. Few seeds "
            "make them wide: a difference that is not clear may still be real."
        ]
        if any(verdict.baseline and verdict.benchmarks for verdict in self.verdicts):
            caveats.append(
                "Each benchmark is one more chance of a fluke, so the intervals that can decide are wider than 95%, "
                "and say so."
            )
        if self.best_of_many:
            caveats.append(self.best_of_many)
        if self._chosen_now:
            caveats.append(
                f"{self.metric} was chosen to decide after the runs were made. Among several metrics, one often "
                "looks clear by chance: name it beforehand, as verdict_metric."
            )
        return caveats


def _same_results(first: Arm, second: Arm) -> bool:
    return [scores.prompts for scores in first.seeds] == [scores.prompts for scores in second.seeds]
