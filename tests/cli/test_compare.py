"""`maxent-grpo compare`. But for the last test, the runs train in this process, which saves importing torch anew."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from maxent_grpo.cli.main import main
from maxent_grpo.experiments import trials
from maxent_grpo.runs.reading import load_run

REWARD = "def paid(completions, **_):\n    return [float('1' in text) for text in completions]\n"
COMMON = "extends: base.yaml\neval_dataset_name: held.jsonl\nreward_funcs: [paid.py:paid]\nsave_steps: 1\n"


@pytest.fixture(autouse=True)
def recipes(place):
    place.rows("held.jsonl", [{"question": f"{n} + 2 =", "answer": str(n + 2)} for n in range(6)])
    place.write("paid.py", REWARD)
    place.write("a.yaml", COMMON)
    place.write("b.yaml", f"{COMMON}objective: maxent_listwise\n")


@pytest.fixture
def started(monkeypatch):
    """The labels of the runs that were started."""
    labels = []

    def train_here(trial, environment):
        labels.append(trial.label)
        return main(["train", *trial.arguments])

    monkeypatch.setattr(trials, "train", train_here)
    return labels


def test_finished_runs_are_kept_and_an_interrupted_one_resumes(place, started):
    command = ("compare", "a.yaml", "b.yaml", "--output_dir", "out", "--max_steps", "3", "--seeds")
    assert place.main(*command, "1").status == 0
    assert started == ["a, seed 1", "b, seed 1"]
    before = load_run(Path("out/b/seed-1"))
    assert (before.options["seed"], before.options["max_steps"]) == (1, 3)

    place.write("out/b/seed-1/run.json", json.dumps(before.state | {"status": "interrupted", "step": 2}))
    Path("out/b/seed-1/checkpoint-3").rename("set-aside")
    first_checkpoint = Path("out/b/seed-1/checkpoint-1").stat().st_mtime_ns
    outcome = place.main(*command, "1,2")
    assert outcome.status == 0, outcome.err
    assert started[2:] == ["b, seed 1", "a, seed 2", "b, seed 2"]
    assert Path("out/b/seed-1/checkpoint-1").stat().st_mtime_ns == first_checkpoint
    assert load_run(Path("out/b/seed-1")).series("reward") == before.series("reward")

    last = {name: [load_run(Path(f"out/{name}/seed-{seed}")).metrics[3] for seed in (1, 2)] for name in "ab"}
    means = {name: sum(line["eval_pass_at_1"] for line in lines) / 2 for name, lines in last.items()}
    (verdict,) = json.loads(Path("out/comparison.json").read_text())["against_first"]
    assert verdict["rows"][0]["difference"]["mean"] == pytest.approx(means["b"] - means["a"])
    assert "Means over 2 seeds" in outcome.out
    assert Path("out/report.html").is_file()

    refused = place.main(*command, "1", "--learning_rate", "0.5")
    assert refused.status == 2
    assert "out/a/seed-1 holds a run with other options: learning_rate was 0.01 and is now 0.5" in refused.err


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        (f"{COMMON}objective: maxent_listwize", "maxent_listwise"),
        (f"{COMMON}dataset_name: absent.jsonl", "absent.jsonl"),
        (f"{COMMON}push_to_hub: true", "--push_to_hub false"),
        ("extends: base.yaml", "no evaluation set"),
    ],
)
def test_a_mistake_in_the_last_recipe_is_found_before_anything_trains(place, started, lines, complaint):
    place.write("b.yaml", lines)
    outcome = place.main("compare", "a.yaml", "b.yaml")
    assert (outcome.status, started) == (2, [])
    assert "b.yaml" in outcome.err
    assert complaint in outcome.err


@pytest.mark.parametrize(("words", "complaint"), [(["--seed", "1"], "--seeds"), (["./a.yaml"], "named twice")])
def test_a_comparison_that_would_compare_nothing_is_refused(place, words, complaint):
    outcome = place.main("compare", "a.yaml", *words)
    assert outcome.status == 2
    assert complaint in outcome.err


def test_recipes_of_the_same_name_get_folders_of_their_own(place, monkeypatch):
    for folder in ("old", "new"):
        place.write(f"{folder}/a.yaml", "extends: ../a.yaml")
    planned = []
    monkeypatch.setattr(trials, "plan_trials", lambda recipes, *_: planned.extend(recipes) or sys.exit())
    with pytest.raises(SystemExit):
        place.main("compare", "old/a.yaml", "new/a.yaml", "b.yaml")
    assert planned == ["old/a", "new/a", "b"]


def test_a_signal_reaches_the_run_which_saves_and_stops_the_comparison(place):
    stop = f"import os, time\n{REWARD}\ndef stop(completions, trainer_state, **_):\n"
    stop += "    if trainer_state.global_step == 1:\n"
    stop += f"        os.kill({os.getpid()}, {signal.SIGTERM:d})\n        time.sleep(1)\n    return paid(completions)\n"
    place.write("stop.py", stop)
    outcome = place.main("compare", "a.yaml", "b.yaml", "--reward_funcs", "stop.py:stop", "--max_steps", "500")
    assert outcome.status == 128 + signal.SIGTERM
    assert "a, seed 1 did not finish" in outcome.err
    assert load_run(Path("runs/compare/a/seed-1")).state["status"] == "interrupted"
    assert list(Path("runs/compare/a/seed-1").glob("checkpoint-*"))
    assert not Path("runs/compare/b").exists()
