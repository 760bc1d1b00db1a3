"""Run folders with known contents, written without a trainer."""

import json
import math
import random

import yaml

HOSTILE = '</script><img src=x onerror="window.pwned=1"><!-- <a href="https://example.invalid">&amp;</a>'
COLUMNS = [
    "step",
    "prompt_index",
    "completion_index",
    "prompt",
    "completion",
    "reward_total",
    "advantage",
    "q_mass",
    "update_weight_raw",
    "update_mass_proxy",
]


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_evaluation(folder, step, successes, *, distinct=2, benchmarks=(None,), prompt="Prompt"):
    """One prompt for each count of successes, out of 8 samples and with 4 valid answers."""
    prompts = [
        {
            "index": index,
            "benchmark": benchmarks[index % len(benchmarks)],
            "prompt": f"{prompt} {index}",
            "samples": 8,
            "successes": count,
            "distinct": min(count, distinct),
            "num_valid_answers": 4,
            "reward": count / 8,
            "greedy_success": None,
            "greedy_reward": None,
            "completions": [
                {"text": f" {row}.", "reward": float(row < count), "success": row < count} for row in range(8)
            ],
        }
        for index, count in enumerate(successes)
    ]
    write_json(
        folder / f"evaluations/eval_step_{step:06d}.json", {"format_version": 1, "step": step, "prompts": prompts}
    )


def write_table(folder, step, text, groups=2, size=4):
    data = [
        [step, group, row, f"Prompt {group}", text, float(row == 0), 0.75 if row == 0 else -0.25, None, 0.5, 1 / size]
        for group in range(groups)
        for row in range(size)
    ]
    write_json(folder / f"rich_completions/rich_completions_step_{step:06d}.json", {"columns": COLUMNS, "data": data})


def write_run(folder, *, steps=30, before=None, after=None, status="finished", **options):
    """A run whose reward rises, evaluated with the given successes."""
    write_json(folder / "run.json", {"format_version": 1, "method": "GRPO", "status": status, "max_steps": 50})
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"output_dir": str(folder), "beta": 0.04, **options}))
    rng = random.Random(folder.name)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            noisy = ("kl", "loss", "grad_norm", "completions/mean_length", "completions/diversity/jaccard")
            line = {"step": step, "reward": 0.8 * step / steps + 0.2 * rng.random(), "beta": 0.04}
            line |= {"entropy": math.exp(-step / steps)} | {key: rng.random() for key in noisy}
            print(json.dumps(line), file=file)
    for step, successes in ((0, before), (steps, after)):
        if successes:
            write_evaluation(folder, step, successes)
    return folder
