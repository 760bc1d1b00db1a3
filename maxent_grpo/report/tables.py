"""The report's tables, and their text in Markdown and in LaTeX."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from maxent_grpo.metrics.names import metric_label
from maxent_grpo.report.findings import Findings
from maxent_grpo.report.formats import counted, figure, format_difference, format_interval
from maxent_grpo.report.intervals import Estimate
from maxent_grpo.report.rows import Row
from maxent_grpo.report.scores import Arm
from maxent_grpo.report.verdict import Verdict

_NAMES_WIDTH = 32  # two longer names stand in a table's title alone, or it would not fit a page
# An underscore inside a word, as in learning_rate, is no markup; nor are the brackets of an interval.
_MARKDOWN = re.compile(r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|^[#+=-]|(?<=^\d)[.)](?= )")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after a row's end, they would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "≈": r"$\approx$", "×": r"$\times$"}
)


class Numbers(NamedTuple):
    """A cell of figures, which needs no escaping. `remark` follows them as text."""

    value: str = ""
    interval: str = ""
    remark: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, self))


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str | Numbers]]

    @property
    def lines(self) -> list[Sequence[str | Numbers]]:
        return [self.header, *self.rows]


Block = str | Table  # a paragraph or a table


def document(findings: Findings, *, with_intervals: bool) -> list[Block]:
    """The means, then each verdict with its paired differences, then the caveats."""
    arms = [arm for arm, _ in findings.starts + findings.ends]
    benchmarks = sorted(set[str]().union(*(arm.benchmarks for arm in arms)))
    places = [None, *benchmarks] if with_intervals and len(benchmarks) > 1 else [None]
    blocks: list[Block] = [_means(findings, arms, place, with_intervals) for place in places if arms]
    for verdict in findings.verdicts:
        blocks += [" ".join([verdict.headline, verdict.detail, *verdict.notes])]
        blocks += [verdict.temperature.sentence] if verdict.temperature else []
        if verdict.baseline and verdict.rows:
            title = f"{verdict.arm} against {verdict.baseline}"
            blocks.append(_differences(title, verdict, verdict.rows))
            blocks += [
                _differences(f"Benchmark {name}: {title}", verdict, own) for name, own in verdict.benchmarks.items()
            ]
    if findings.rivals:
        blocks += [
            f"{name}, against its start: {own.temperature.sentence}"
            for name, own in findings.own.items()
            if own.temperature
        ]
    return blocks + findings.caveats


def overview(findings: Findings) -> Table | None:
    """Every arm's means and its outcome against the first; None for fewer than three arms."""
    if not findings.best_of_many:
        return None
    means = _means(findings, [arm for arm, _ in findings.starts + findings.ends], None, with_intervals=True)
    judged = [findings.rivals.get(each.name) if each.holds(arm) else None for arm, each in findings.ends]
    outcomes = [""] * len(findings.starts) + [verdict.outcome if verdict else "" for verdict in judged]
    rows = [[*row, outcome] for row, outcome in zip(means.rows, outcomes, strict=True)]
    return Table(means.title, [*means.header, f"against {findings.evaluated[0].name}"], rows)


def by_seed(findings: Findings) -> Table | None:
    """Each run's own means; None with one seed."""
    if findings.seeds == 1:
        return None
    metrics = findings.headline_metrics
    rows: list[list[str | Numbers]] = [
        [
            arm.name,
            str(scores.seed if scores.seed is not None else f"#{place + 1}"),
            *_cells(alone, metrics, None, False),
        ]
        for arm, _ in findings.ends
        for place, scores in enumerate(arm.seeds)
        for alone in [Arm(arm.name, [scores])]
    ]
    return Table("By seed", ["", "seed", *map(metric_label, metrics)], rows)


def level_of(estimate: Estimate | None) -> str:
    """Said beside an interval that is wider than the 95% of its column."""
    return f"({estimate.level * 100:.4g}%)" if estimate and estimate.interval and estimate.level > 0.951 else ""


def markdown(blocks: Sequence[Block]) -> str:
    """Aligned for the terminal, and never wrapped or cut."""
    return "\n\n".join(_markdown_table(block) if isinstance(block, Table) else _as_markdown(block) for block in blocks)


def latex(blocks: Sequence[Block]) -> str:
    """For `\\input`. It needs no package."""
    return "\n\n".join(_latex_table(block) if isinstance(block, Table) else _as_latex(block) for block in blocks)


def _means(findings: Findings, arms: list[Arm], benchmark: str | None, with_intervals: bool) -> Table:
    metrics = findings.headline_metrics
    title = f"Means over {'one seed' if findings.seeds == 1 else counted(findings.seeds, 'seed')}"
    title += (f" on {benchmark}" if benchmark else "") + (", with 95% intervals" if with_intervals else "")
    rows: list[list[str | Numbers]] = [[arm.name, *_cells(arm, metrics, benchmark, with_intervals)] for arm in arms]
    return Table(title, ["", *map(metric_label, metrics)], rows)


def _cells(arm: Arm, metrics: list[str], benchmark: str | None, with_intervals: bool) -> list[str | Numbers]:
    return [
        Numbers(figure(mean.mean), format_interval(mean) if with_intervals and mean.interval else "") if mean else "n/a"
        for mean in (arm.mean(metric, benchmark) for metric in metrics)
    ]


def _differences(title: str, verdict: Verdict, rows: Sequence[Row]) -> Table:
    cells: list[list[str | Numbers]] = [
        [
            row.label,
            Numbers(figure(row.baseline.mean)) if row.baseline else "n/a",
            Numbers(figure(row.value.mean)),
            Numbers(format_difference(gap)) if (gap := row.difference) else "n/a",
            Numbers("", format_interval(gap, "+"), level_of(gap)) if gap and gap.interval else "n/a",
            row.reading,
        ]
        for row in rows
    ]
    names = (
        [verdict.baseline, verdict.arm] if len(verdict.baseline + verdict.arm) <= _NAMES_WIDTH else ["baseline", "arm"]
    )
    return Table(title, ["", *names, "difference", "95% interval", ""], cells)


def _one_line(text: str) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def _as_markdown(cell: str | Numbers) -> str:
    return str(cell) if isinstance(cell, Numbers) else _MARKDOWN.sub(r"\\\g<0>", _one_line(cell))


def _markdown_table(table: Table) -> str:
    header, *rows = ([_as_markdown(cell) for cell in row] for row in table.lines)
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in [header, rule, *rows])
    return f"{_as_markdown(table.title)}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _as_latex(cell: str | Numbers) -> str:
    if not isinstance(cell, Numbers):
        return _one_line(cell).translate(_LATEX)
    if cell.value and cell.interval:
        return rf"\shortstack{{${cell.value}$ \\ \scriptsize ${cell.interval}$}}"
    return f"${cell.value or cell.interval}$ {_as_latex(cell.remark)}".strip()


def _latex_table(table: Table) -> str:
    header, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in table.lines)
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\small",
        rf"\caption{{{_as_latex(table.title)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        *(r"\hline", header, r"\hline", *rows, r"\hline"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)
