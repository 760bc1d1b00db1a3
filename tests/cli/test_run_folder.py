"""A run touches only its own files, keeps others out while it trains, and has one history."""

import json
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from maxent_grpo.cli.main import main
from maxent_grpo.runs.lock import is_locked

RUN = Path("runs/mine")
REWARD = """
import os

def pay(completions, trainer_state, **kwargs):
    for name in ("AT_STEP", "IN_EVALUATION"):
        step, _, action = os.environ.get(name, "").partition(":")
        evaluating = "+2?" in kwargs["prompts"][0]
        if step == str(trainer_state.global_step) and evaluating == (name == "IN_EVALUATION"):
            del os.environ[name]
            exec(action)
    return [float(text[:1] < "h") for text in completions]
"""
SIX_STEPS = "reward_funcs: pay.py:pay\ncheck_rewards: false\nmax_steps: 6\nsave_steps: 2\ndisable_tqdm: true\n"
EVALUATED = SIX_STEPS + "eval_dataset_name: test.jsonl\nper_device_eval_batch_size: 4\n"
STOP = f"os.kill(os.getpid(), {signal.SIGTERM.value})"
RESUME = ("--resume_from_checkpoint", "true")
KEPT = ("model_best.safetensors", "model.safetensors.bak", "adapter_model.gguf", "vocab.txt", "evaluations/notes.json")


@pytest.fixture(autouse=True)
def reward_file(place):
    place.write("pay.py", REWARD)


def steps_with(key, folder=RUN):
    path = folder / "metrics.jsonl"
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return [line["step"] for line in lines if key in line]


def state():
    return json.loads((RUN / "run.json").read_text())


def contents(folder=RUN):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def same_weights(one, other):
    first, second = (load_file(Path(folder) / "model.safetensors") for folder in (one, other))
    return all(torch.equal(first[name], second[name]) for name in first)


def keep(place, names):
    for name in names:
        place.write(RUN / name, f"my {name}")
    return {name: f"my {name}".encode() for name in names}


def test_overwrite_and_rotation_delete_only_what_the_run_wrote(place):
    assert place.run("train", EVALUATED + "log_completions: true").status == 0
    mine = keep(place, [*KEPT, "checkpoint-2/model.gguf", "checkpoint-6/README.md", "checkpoint-99/notes.txt"])
    outcome = place.run(
        "train", SIX_STEPS + "max_grad_norm: 2\nuse_peft: true\nsave_total_limit: 1", "--overwrite", "--max_steps", "4"
    )
    assert outcome.status == 0, outcome.err
    left = contents()
    assert mine.items() <= left.items()
    gone = ("checkpoint-2/", "checkpoint-6/", "evaluations/", "completions/", "model.safetensors", "config.json")
    assert [name for name in left.keys() - mine.keys() if name.startswith(gone)] == []


@pytest.mark.parametrize("words", [(), ("--overwrite",), RESUME])
def test_a_folder_with_the_users_own_files_under_the_runs_names_is_refused(place, no_weights, words):
    mine = keep(place, ["README.md", "config.json", "recipe.yaml", "model.safetensors"])
    outcome = place.run("train", SIX_STEPS, *words)
    assert outcome.status == 2
    assert all(name in outcome.err for name in mine)
    assert contents() == mine


def test_so_is_one_with_a_name_that_the_tokenizer_would_take(place):
    mine = keep(place, ["tokenizer.json"])
    outcome = place.run("train", SIX_STEPS)
    assert outcome.status == 2 and "tokenizer.json" in outcome.err
    assert contents() == mine


def test_a_readme_written_in_place_of_the_card_is_the_users(place):
    assert place.run("train").status == 0
    mine = keep(place, ["README.md"])
    assert "README.md" in place.run("train", "", "--overwrite").err
    assert place.run("train", "max_steps: 3", *RESUME).status == 0
    assert mine.items() <= contents().items()


def test_a_rollback_sets_the_later_history_aside_and_the_run_goes_on_from_the_new_one(place, monkeypatch):
    assert place.run("train", EVALUATED).status == 0
    before = contents()
    monkeypatch.setenv("AT_STEP", f"2:{STOP}")
    assert (
        place.run("train", EVALUATED, "--resume_from_checkpoint", f"{RUN}/checkpoint-2", "--beta", "0.1").status == 143
    )
    assert sorted(path.name for path in RUN.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert not (RUN / "model.safetensors").exists() and not (RUN / "report.html").exists()
    aside = contents(RUN / "abandoned/1")
    for name in ("checkpoint-4/optimizer.pt", "checkpoint-6/model.safetensors", "model.safetensors", "metrics.jsonl"):
        assert aside[name] == before[name]

    outcome = place.run("train", EVALUATED, *RESUME, "--beta", "0.1")
    assert "step 4/6" in outcome.out and "step 3/6" not in outcome.out
    assert (steps_with("loss"), steps_with("kl"), steps_with("eval_reward")) == (
        [1, 2, 3, 4, 5, 6],
        [3, 4, 5, 6],
        [0, 6],
    )

    assert (
        place.run(
            "train", EVALUATED, "--resume_from_checkpoint", f"{RUN}/abandoned/1/checkpoint-4", "--output_dir", "back"
        ).status
        == 0
    )
    assert same_weights("back", RUN / "abandoned/1")
    assert steps_with("loss", Path("back")) == [1, 2, 3, 4, 5, 6]


def test_a_run_that_fails_says_so_and_leaves_no_old_report(place, monkeypatch):
    assert place.run("train", SIX_STEPS, "--max_steps", "2").status == 0
    monkeypatch.setenv("AT_STEP", "3:raise KeyError('level')")
    assert place.run("train", SIX_STEPS, *RESUME).status == 2
    assert (state()["status"], state()["step"], state()["max_steps"]) == ("failed", 3, 6)
    assert "level" in state()["error"]
    assert not (RUN / "report.html").exists()
    assert place.run("train", SIX_STEPS, *RESUME).status == 0
    assert "error" not in state()


@pytest.mark.parametrize("step", [0, 3, 6])
def test_a_stop_during_an_evaluation_saves_first_and_the_resume_evaluates(place, monkeypatch, step):
    lines = EVALUATED + "eval_strategy: steps\neval_steps: 3\n"
    monkeypatch.setenv("IN_EVALUATION", f"{step}:{STOP}")
    assert place.run("train", lines).status == 143
    assert (state()["status"], state()["step"]) == ("interrupted", step)
    assert step not in steps_with("eval_reward")
    assert (RUN / f"checkpoint-{step}").exists()

    assert place.run("train", lines, *RESUME).status == 0
    assert place.run("train", lines, "--output_dir", "unbroken").status == 0
    assert (steps_with("loss"), steps_with("eval_reward")) == ([1, 2, 3, 4, 5, 6], [0, 3, 6])
    assert same_weights(RUN, "unbroken")
    assert contents(RUN / "evaluations") == contents(Path("unbroken/evaluations"))


@pytest.mark.parametrize(("action", "status", "peft"), [(STOP, 143, "false"), ("raise KeyError('level')", 2, "true")])
def test_a_resume_finishes_the_last_evaluation_of_a_run_without_checkpoints(place, monkeypatch, action, status, peft):
    lines = EVALUATED + f"save_strategy: no\nuse_peft: {peft}\n"
    monkeypatch.setenv("IN_EVALUATION", f"6:{action}")
    assert place.run("train", lines).status == status
    before = contents()
    assert "--resume_from_checkpoint" in place.run("train", lines).err

    outcome = place.run("train", lines, *RESUME)
    assert outcome.status == 0, outcome.err
    assert (state()["status"], state()["step"], steps_with("eval_reward")) == ("finished", 6, [0, 6])
    assert {name for name, content in before.items() if contents()[name] != content} <= {
        "run.json",
        "metrics.jsonl",
        ".maxent-files",
    }
    assert (RUN / "report.html").exists() and "step 6" in (RUN / "README.md").read_text()
    assert place.run("train", lines, "--output_dir", "unbroken").status == 0
    last = [
        json.loads((folder / "evaluations/eval_step_000006.json").read_text()) for folder in (RUN, Path("unbroken"))
    ]
    assert last[0]["prompts"] == last[1]["prompts"]


def in_a_process(folder, words, kill_after):
    """The command, killed at the given one of its operations on the run's folder."""
    os.chdir(folder)
    seen = []

    def hook(event, args):
        changes = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and args[1] in ("w", "a"))
        if changes and "mine" in str(args[0]):
            seen.append(event)
            if len(seen) == kill_after:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    sys.exit(main(["train", "mine.yaml", *words]))


def run_elsewhere(words, kill_after=None):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.resumable"])
    process = context.Process(target=in_a_process, args=(Path.cwd(), words, kill_after))
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def intrude():
    """Called by the reward function, while a run is training."""
    assert is_locked(RUN)
    before = contents()
    Path("intruder").write_text(str(run_elsewhere(["--overwrite"])))
    assert contents() == before


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCES", "2"))))
def test_any_sequence_of_events_leaves_the_users_files_and_one_history(place, monkeypatch, seed):
    """`SEQUENCES=30` is the long form."""
    rng = random.Random(seed)
    lines = SIX_STEPS + rng.choice(["", "save_total_limit: 2"])
    assert place.run("train", lines, "--output_dir", "unbroken").status == 0
    mine = keep(place, KEPT)
    events = ["train", "stop", "kill", "kill", "roll back", "roll back", "resume", "overwrite", "second process"]
    for event in rng.sample(events, len(events)):
        whole = sorted(str(path.parent) for path in RUN.glob("checkpoint-*/trainer_state.json"))
        back = ("--resume_from_checkpoint", rng.choice(whole)) if whole else RESUME
        words = {"train": (), "roll back": back, "resume": RESUME, "overwrite": ("--overwrite",)}.get(event)
        if event == "kill":
            assert run_elsewhere(rng.choice([RESUME, back, ("--overwrite",)]), rng.randint(1, 90)) in (
                0,
                -signal.SIGKILL,
            )
        elif event == "second process":
            monkeypatch.setenv("AT_STEP", f"1:from {__name__} import intrude; intrude()")
            assert place.run("train", lines, "--overwrite").status == 0
            assert Path("intruder").read_text() == "2"
        else:
            stops = event == "stop" or rng.random() < 0.5
            monkeypatch.setenv("AT_STEP", f"{rng.randint(0, 4)}:{STOP}" if stops else "")
            outcome = place.run("train", lines, *(rng.choice([RESUME, ("--overwrite",)]) if words is None else words))
            assert outcome.status in ((0, 143, 2) if event == "train" else (0, 143)), outcome.err
        monkeypatch.setenv("AT_STEP", "")
        if (RUN / "checkpoint-4").exists() and rng.random() < 0.3:
            mine |= keep(place, ["checkpoint-4/model.gguf"])
        assert mine.items() <= contents().items(), event
        assert steps_with("loss") == list(range(1, len(steps_with("loss")) + 1)), event
        assert not is_locked(RUN)

    outcome = place.run("train", lines, *RESUME)
    assert outcome.status == 0, outcome.err
    assert steps_with("loss") == [1, 2, 3, 4, 5, 6]
    assert same_weights(RUN, "unbroken")
    assert mine.items() <= contents().items()
