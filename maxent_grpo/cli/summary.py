"""What `train` and `eval` print when they are done: the figures, and a few answers."""

from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from maxent_grpo.cli.console import printable
from maxent_grpo.metrics.names import headline_metrics, metric_label
from maxent_grpo.report.entrants import Entrant
from maxent_grpo.report.formats import counted, figure, rounded
from maxent_grpo.report.prompts import user_turn
from maxent_grpo.report.scores import Arm, Scores
from maxent_grpo.report.verdict import judge_training
from maxent_grpo.runs.reading import Run, load_run

_PROMPTS = 3
_ANSWERS = 4
_PROMPT_WIDTH = 110
_ANSWER_WIDTH = 60


def summarise(folder: Path) -> str:
    """The first and the last evaluation of a run with the verdict, or its training reward if it has none."""
    run = load_run(folder)
    entrant = Entrant(run.name, [run])
    if entrant.end is None:
        steps, rewards = run.series("reward")
        moved = (
            f"Training reward: {rewards[0]:.3f} at step {steps[0]}, {rewards[-1]:.3f} at step {steps[-1]}. "
            if steps
            else ""
        )
        return f"{moved}With an evaluation set, the model is scored before and after."
    ends = [arm.seeds[0] for arm in (entrant.start, entrant.end, entrant.last) if arm]
    labels = ["before", "after"] if len(ends) == 2 and ends[0].step == 0 else [f"step {end.step}" for end in ends]
    labels = ["score"] if labels == ["step 0"] else labels
    arms = [Arm(label, [end]) for label, end in zip(labels, ends, strict=True)]
    benchmarks = [None, *sorted(arms[-1].benchmarks)]
    deciding = run.options.get("verdict_metric")
    parts = [_table(arms, each, deciding) for each in (benchmarks[1:] if len(benchmarks) == 2 else benchmarks)]
    parts.append(_answers(run, entrant.end.seeds[0]))
    if entrant.start:
        verdict = judge_training(entrant, deciding)
        parts += map(printable, [verdict.headline, *([verdict.temperature.sentence] if verdict.temperature else [])])
    return "\n\n".join(parts)


def _table(arms: list[Arm], benchmark: str | None, deciding: str | None) -> str:
    prompts = [prompt for prompt in arms[-1].seeds[0].prompts if benchmark in (None, prompt.benchmark)]
    title = printable(f"{benchmark or 'Held out'}, {counted(len(prompts), 'prompt')}")
    width = max(len(title), 20)
    lines = [f"{title:{width}}" + "".join(f"{arm.name:>10}" for arm in arms)]
    metrics = arms[-1].metrics
    # mean@n is pass@1 under the name that says how many samples it rests on.
    mean = next((key for key in metrics if key.startswith("mean_at_")), "pass_at_1")
    for metric in (mean if key == "pass_at_1" else key for key in headline_metrics(metrics, deciding)):
        if any(means := [arm.mean(metric, benchmark) for arm in arms]):
            cells = (figure(each.mean) if each else "-" for each in means)
            lines.append(f"  {metric_label(metric):{width - 2}}" + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(lines)


def _answers(run: Run, scores: Scores) -> str:
    lines = ["Sample answers:"]
    for entry in islice(scores.saved.entries() if scores.saved else (), _PROMPTS):
        question = user_turn(str(entry["prompt"]), run.options.get("system_prompt"))
        lines += [f"  {_ending(question, _PROMPT_WIDTH)}", *_commonest(entry)]
    return "\n".join(lines)


def _commonest(entry: dict[str, Any]) -> list[str]:
    counts = Counter((completion["text"], completion["reward"]) for completion in entry["completions"])
    return [
        f"    {count} × {_ending(text, _ANSWER_WIDTH)!r}, reward {'none' if reward is None else f'{rounded(reward):g}'}"
        for (text, reward), count in counts.most_common(_ANSWERS)
    ]


def _ending(text: str, width: int) -> str:
    """The question ends a prompt, and the answer ends a completion."""
    text = printable(" ".join(text.split()))
    return text if len(text) <= width else f"…{text[-width:]}"
