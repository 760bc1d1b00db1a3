"""Recipes that were trained over the same seeds, compared with the first: as text and as a report."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from maxent_grpo.errors import UserError
from maxent_grpo.report.charts import UNTRAINED_COLOR, Drawn, color_of, coverage_chart, pass_at_k_chart
from maxent_grpo.report.page import Entrant, Page, write_page
from maxent_grpo.report.scores import Arm, Scores, first_and_last, headline_metrics, metric_label
from maxent_grpo.report.verdict import Row, Verdict, format_interval, judge_rival, judge_training
from maxent_grpo.runs.reading import Run
from maxent_grpo.runs.writing import FORMAT_VERSION


class Comparison:
    """The last evaluations of each recipe's runs, which are given in the same order of seeds for all."""

    def __init__(self, runs: Mapping[str, Sequence[Run]]) -> None:
        self._entrants = [Entrant(name, color_of(index), runs[name]) for index, name in enumerate(runs)]
        ends = {name: [_evaluations(run) for run in runs[name]] for name in runs}
        self._trained = [Arm(name, [scores[-1] for scores in ends[name]]) for name in runs]
        self._starts = {
            name: Arm("untrained", [scores[0] for scores in ends[name]])
            for name in runs
            if all(scores[0].step == 0 for scores in ends[name])
        }
        self._rivals = [judge_rival(arm, self._trained[0]) for arm in self._trained[1:]]
        self._own = [
            (arm.name, judge_training(arm, self._starts[arm.name])) for arm in self._trained if arm.name in self._starts
        ]

    def text(self) -> str:
        """Markdown: the means, then each paired difference with its interval."""
        parts = [f"Means over {self._seeds()}", _table(self._means())]
        for verdict in self._rivals or [verdict for _, verdict in self._own]:
            parts += [f"{verdict.headline} {verdict.detail}", _table(_differences(verdict, verdict.rows))]
            for benchmark, rows in verdict.benchmarks.items():
                parts += [f"Benchmark {benchmark}", _table(_differences(verdict, rows))]
        return "\n\n".join([*parts, self._caveat()])

    def write(self, folder: Path) -> Path:
        """Write `report.html`, whose path is returned, and the same figures as `comparison.json`."""
        drawn = [Drawn(arm, UNTRAINED_COLOR, faded=True) for arm in self._untrained()]
        drawn += [Drawn(arm, entrant.color) for arm, entrant in zip(self._trained, self._entrants, strict=True)]
        page = Page(
            title=" vs ".join(arm.name for arm in self._trained),
            entrants=self._entrants,
            verdicts=self._rivals,
            per_run=self._own,
            evaluation_charts=coverage_chart(drawn) + pass_at_k_chart(drawn),
            caveat=self._caveat(),
        )
        report = write_page(page, folder / "report.html")
        figures = {
            "format_version": FORMAT_VERSION,
            "against_first": [asdict(verdict) for verdict in self._rivals],
            "against_untrained": [asdict(verdict) for _, verdict in self._own],
        }
        (folder / "comparison.json").write_text(json.dumps(figures, indent=1), encoding="utf-8")
        return report

    def _untrained(self) -> list[Arm]:
        """One untrained model for each set of recipes that began with the same results."""
        results = {name: [scores.prompts for scores in arm.seeds] for name, arm in self._starts.items()}
        sharing: dict[str, list[str]] = {}
        for name, result in results.items():
            sharing.setdefault(next(first for first in results if results[first] == result), []).append(name)
        if len(sharing) == 1:
            return [self._starts[first] for first in sharing]
        labels = {first: f"{first} and {len(rest)} more" if rest else first for first, *rest in sharing.values()}
        return [Arm(f"untrained ({label})", self._starts[first].seeds) for first, label in labels.items()]

    def _means(self) -> list[list[str]]:
        metrics = headline_metrics(set().union(*(arm.metrics() for arm in self._trained)))
        rows = [["", *map(metric_label, metrics)]]
        for arm in [*self._untrained(), *self._trained]:
            rows.append([arm.name, *(f"{mean.mean:.3f}" if mean else "n/a" for mean in map(arm.mean, metrics))])
        return rows

    def _seeds(self) -> str:
        count = len(self._trained[0].seeds)
        return "one seed" if count == 1 else f"{count} seeds"

    def _caveat(self) -> str:
        if len(self._trained[0].seeds) == 1:
            return (
                "With one seed, the bootstrap intervals carry only the variation between prompts: another seed may "
                "reverse a difference that looks clear here. Use three or more."
            )
        return (
            f"The bootstrap intervals carry the variation between prompts and between the {self._seeds()}. "
            "Few seeds make them wide: a difference that is not clear may still be real."
        )


def _evaluations(run: Run) -> list[Scores]:
    if ends := first_and_last(run):
        return ends
    raise UserError(f"{run.path} holds no evaluation to compare. Delete that folder to train it again.")


def _differences(verdict: Verdict, rows: Sequence[Row]) -> list[list[str]]:
    table = [["", verdict.baseline, verdict.arm, "difference", "95% interval", ""]]
    for row in rows:
        baseline = f"{row.baseline.mean:.3f}" if row.baseline else "n/a"
        difference = f"{row.difference.mean:+z.3f}" if row.difference else "n/a"
        interval = format_interval(row.difference, "+")
        table.append([row.label, baseline, f"{row.value.mean:.3f}", difference, interval, row.reading])
    return table


def _table(rows: list[list[str]]) -> str:
    """Aligned for the terminal, never wrapped or cut, and fit to paste into Markdown."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in [rows[0], rule, *rows[1:]])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
