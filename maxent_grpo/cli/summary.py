"""What `train` and `eval` print when they are done: the figures, and a few answers."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from maxent_grpo.cli.console import printable
from maxent_grpo.report.scores import Arm, first_and_last, headline_metrics, metric_label
from maxent_grpo.runs.reading import Run, load_run, read_json

_PROMPTS = 3
_ANSWERS = 4
_PROMPT_WIDTH = 110
_ANSWER_WIDTH = 60
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>]*[|｜]>")


def summarise(folder: Path) -> str:
    """The first and the last evaluation of a run, or its training reward if it has none."""
    run = load_run(folder)
    ends = first_and_last(run)
    if not ends:
        steps, rewards = run.series("reward")
        moved = (
            f"Training reward: {rewards[0]:.3f} at step {steps[0]}, {rewards[-1]:.3f} at step {steps[-1]}. "
            if steps
            else ""
        )
        return f"{moved}With an evaluation set, the model is scored before and after."
    labels = ["before", "after"] if len(ends) == 2 and ends[0].step == 0 else [f"step {end.step}" for end in ends]
    labels = ["score"] if labels == ["step 0"] else labels
    arms = [Arm(label, [end]) for label, end in zip(labels, ends, strict=True)]
    benchmarks = [None, *sorted(arms[-1].benchmarks())]
    tables = [_table(arms, benchmark) for benchmark in (benchmarks[1:] if len(benchmarks) == 2 else benchmarks)]
    return "\n\n".join([*tables, _answers(run, ends[-1].step)])


def _table(arms: list[Arm], benchmark: str | None) -> str:
    prompts = [prompt for prompt in arms[-1].seeds[0].prompts if benchmark in (None, prompt.benchmark)]
    title = printable(f"{benchmark or 'Held out'}, {len(prompts)} prompts")
    width = max(len(title), 20)
    lines = [f"{title:{width}}" + "".join(f"{arm.name:>10}" for arm in arms)]
    metrics = arms[-1].metrics()
    # mean@n is pass@1 under the name that says how many samples it rests on.
    mean = next((key for key in metrics if key.startswith("mean_at_")), "pass_at_1")
    for metric in (mean if key == "pass_at_1" else key for key in headline_metrics(metrics)):
        means = [arm.mean(metric, benchmark) for arm in arms]
        if any(means):
            cells = (f"{estimate.mean:.3f}" if estimate else "-" for estimate in means)
            lines.append(f"  {metric_label(metric):{width - 2}}" + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(lines)


def _answers(run: Run, step: int) -> str:
    entries = read_json(dict(run.step_files("evaluations"))[step])["prompts"]
    lines = ["Sample answers:"]
    for entry in entries[:_PROMPTS]:
        lines += [f"  {_ending(_SPECIAL_TOKEN.sub(' ', entry['prompt']), _PROMPT_WIDTH)}", *_commonest(entry)]
    return "\n".join(lines)


def _commonest(entry: dict[str, Any]) -> list[str]:
    counts = Counter((completion["text"], completion["reward"]) for completion in entry["completions"])
    return [
        f"    {count} × {_ending(text, _ANSWER_WIDTH)!r}, reward {'none' if reward is None else f'{reward:.3g}'}"
        for (text, reward), count in counts.most_common(_ANSWERS)
    ]


def _ending(text: str, width: int) -> str:
    """The question ends a prompt, and the answer ends a completion."""
    text = printable(" ".join(text.split()))
    return text if len(text) <= width else f"…{text[-width:]}"
