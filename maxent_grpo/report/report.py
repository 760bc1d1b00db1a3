"""The report of one run, or of several side by side."""

from collections.abc import Sequence
from pathlib import Path

from maxent_grpo.errors import UserError
from maxent_grpo.report.charts import UNTRAINED_COLOR, Drawn, color_of, coverage_chart, pass_at_k_chart
from maxent_grpo.report.page import Entrant, Page, write_page
from maxent_grpo.report.scores import Arm, Scores, first_and_last
from maxent_grpo.report.verdict import Verdict, judge_rival, judge_run
from maxent_grpo.runs.reading import Run, load_run

_CAVEAT = (
    "Intervals are paired bootstrap intervals over the evaluation prompts. They leave out how much another seed would "
    "differ, which the compare command measures."
)


def write_report(run_dirs: Sequence[Path], output: Path | None = None) -> Path:
    """Write one self-contained HTML page and return its path: `output`, or `report.html` in the first run.

    The runs need not be finished. Each further run is compared with the first.
    """
    paths = [Path(run_dir) for run_dir in run_dirs]
    runs = [_load(path, name) for path, name in zip(paths, _names(paths), strict=True)]
    entrants = [Entrant(run.name, color_of(index), [run]) for index, run in enumerate(runs)]
    evaluations = [first_and_last(run) for run in runs]
    own = [(run.name, judge_run(run, ends)) for run, ends in zip(runs, evaluations, strict=True)]
    drawn = _drawn(entrants, evaluations)
    page = Page(
        title=" vs ".join(run.name for run in runs) if len(runs) <= 3 else f"{len(runs)} runs",
        entrants=entrants,
        verdicts=[own[0][1]] if len(runs) == 1 else _rivals(runs, evaluations),
        per_run=[] if len(runs) == 1 else own,
        evaluation_charts=pass_at_k_chart(drawn) + coverage_chart(drawn),
        caveat=_CAVEAT if drawn else "With an evaluation set, the verdict compares the model before and after.",
    )
    return write_page(page, Path(output or paths[0] / "report.html"))


def _load(path: Path, name: str) -> Run:
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give the output_dir of a run.")
    run = load_run(path, name)
    if not (run.options or run.state or (path / "metrics.jsonl").exists() or run.step_files("evaluations")):
        inside = sorted(str(file.parent) for pattern in ("*", "*/*") for file in path.glob(f"{pattern}/metrics.jsonl"))
        remedy = f"Runs inside it: {', '.join(inside[:6])}" if inside else "Give the output_dir of a run"
        raise UserError(f"{path} is not a run: it has no metrics.jsonl. {remedy}.")
    return run


def _names(paths: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [path.resolve().parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(each[-depth:]) for each in parts]


def _rivals(runs: list[Run], evaluations: list[list[Scores]]) -> list[Verdict]:
    """Each run's last evaluation against the first run's, named with its step unless all are of the same."""
    last = [(run.name, ends[-1]) for run, ends in zip(runs, evaluations, strict=True) if ends]
    same_step = len({scores.step for _, scores in last}) == 1
    arms = [Arm(name if same_step else f"{name} (step {scores.step})", [scores]) for name, scores in last]
    return [judge_rival(arm, arms[0]) for arm in arms[1:]]


def _drawn(entrants: list[Entrant], evaluations: list[list[Scores]]) -> list[Drawn]:
    """Every run before and after. Runs that started alike share one grey start."""
    starts = [ends[0] for ends in evaluations if len(ends) == 2]
    shared = bool(starts) and all(start.step == 0 and start.prompts == starts[0].prompts for start in starts)
    drawn = [Drawn(Arm("untrained", starts[:1]), UNTRAINED_COLOR, faded=True)] if shared else []
    for entrant, ends in zip(entrants, evaluations, strict=True):
        for scores in ends[-1:] if shared else ends:
            name = f"{entrant.name}, step {scores.step}" if len(entrants) > 1 else f"step {scores.step}"
            drawn.append(Drawn(Arm(name, [scores]), entrant.color, faded=scores is not ends[-1]))
    return drawn
