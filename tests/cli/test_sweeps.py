"""Sweeps: their arms, their commands, and real processes side by side. Those are forked, to save importing torch."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from maxent_grpo.cli.main import main
from maxent_grpo.errors import UserError
from maxent_grpo.experiments import processes
from maxent_grpo.experiments.machines import Launcher, share_machine
from maxent_grpo.experiments.sweeps import plan_arms
from maxent_grpo.runs.lock import is_locked
from maxent_grpo.runs.reading import load_run

# Two runs stop in their second step for as long as the file `hold` exists.
REWARD = """\
import os, time

def paid(completions, trainer_state, **_):
    if trainer_state.global_step == 1 and os.path.exists("hold"):
        open(f"held-{os.getpid()}", "w").close()
        while os.path.exists("hold"):
            time.sleep(0.02)
    return [float(any(map(str.isdigit, text))) for text in completions]
"""
RECIPE = "extends: base.yaml\neval_dataset_name: test.jsonl\nreward_funcs: [paid.py:paid]\nsave_steps: 1\n"
SWEEP = ["compare", "a.yaml", "--sweep", "learning_rate=1e-2,1e-1", "--sweep", "beta=0,0.1", "--seeds", "1", "2"]


@pytest.fixture
def recipe(place):
    place.write("paid.py", REWARD)
    place.write("a.yaml", RECIPE)


class Forked:
    """`maxent-grpo ARGUMENTS` in a child of this process, with the part of `Popen` that a comparison uses."""

    def __init__(self, arguments):
        self.returncode, self.pid = None, os.fork()
        if self.pid == 0:
            status = 1
            try:
                torch.set_num_threads(1)
                status = main(arguments)
            finally:
                os._exit(status)

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_sweep_and_its_printed_commands_give_the_same_table(place, recipe, monkeypatch):
    lines = place.main(*SWEEP, "--output_dir", "by-hand", "--dry_run").out.splitlines()
    assert len(lines) == 8
    assert not Path("by-hand").exists()
    for line in lines:
        assert place.main(*shlex.split(line)[3:]).status == 0
    monkeypatch.setattr(processes, "start_process", lambda *_: pytest.fail("started a run that has finished"))
    unbroken = place.main(*SWEEP, "--output_dir", "by-hand")
    assert "learning_rate=1e-1,beta=0.1" in unbroken.out

    # The comparison is killed, and so is one of its two runs. The other goes on alone, and is waited for.
    monkeypatch.setattr(processes, "start_process", lambda command, *_: Forked(command[3:]))
    command = [*SWEEP, "--output_dir", "killed", "--jobs", "2"]
    Path("hold").touch()
    comparison = Forked(command)
    try:
        wait_until(lambda: len(list(Path().glob("held-*"))) == 2)
        os.kill(comparison.pid, signal.SIGKILL)
        os.kill(int(next(Path().glob("held-*")).name.removeprefix("held-")), signal.SIGKILL)
        wait_until(lambda: comparison.poll() is not None)
        wait_until(lambda: sum(map(is_locked, Path("killed").glob("*/seed-*"))) == 1)
        (busy,) = filter(is_locked, Path("killed").glob("*/seed-*"))
        started = []

        def start(command, *_):
            started.append(command[command.index("--output_dir") + 1])
            if len(started) == 2:
                Path("hold").unlink()
            return Forked(command[3:])

        monkeypatch.setattr(processes, "start_process", start)
        again = place.main(*command)
    finally:
        Path("hold").unlink(missing_ok=True)
    assert again.status == 0, again.err
    assert len(started) == 7
    assert str(busy.absolute()) not in started
    assert again.out.replace("killed", "by-hand") == unbroken.out
    for folder in Path("by-hand").glob("*/seed-*"):
        twin = "killed" / folder.relative_to("by-hand")
        assert (twin / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process of its parent's end")
def test_a_run_is_told_to_stop_when_its_comparison_is_killed(tmp_path):
    child = "import signal, time; signal.signal(15, lambda *_: exit('saved')); print('up', flush=True); time.sleep(60)"
    parent = "import os, sys, time; from maxent_grpo.experiments.machines import start_process as start; "
    parent += f"start([sys.executable, '-c', {child!r}], dict(os.environ), None); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", parent], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "up\n"
        process.kill()
        assert process.stderr.read() == "saved\n"


def test_text_stays_text_in_the_printed_commands(place, recipe):
    text, template = 'it\'s $(touch made) `touch made`; "a" \\boxed{}\n* --x\n', "{prompt} & 100%, ../é"
    words = ["--run_name", text, "--sweep", f"prompt_template='{template}',{{prompt}}", "--seeds", "1"]
    place.write("show.py", "import json, sys\nprint(json.dumps(sys.argv[2:]))")
    launcher = f"{shlex.quote(sys.executable)} show.py"
    outcome = place.main("compare", "a.yaml", *words, "--launcher", launcher, "--dry_run")
    assert outcome.status == 0, outcome.err
    line, _ = outcome.out.splitlines()
    arguments = json.loads(subprocess.run(["sh", "-c", line], capture_output=True, check=True).stdout)
    assert place.main(*arguments).status == 0
    (folder,) = Path("runs/compare").glob("*/seed-1")
    assert (load_run(folder).options["run_name"], load_run(folder).options["prompt_template"]) == (text, template)
    assert not Path("made").exists()


def test_a_launchers_batches_are_not_checked_as_those_of_one_process(place, recipe):
    command = ("compare", "a.yaml", "--per_device_train_batch_size", "2", "--seeds", "1", "2", "--dry_run")
    assert place.main(*command).status == 2
    lines = place.main(*command, "--launcher", "accelerate launch --num_processes 2").out.splitlines()
    assert [shlex.split(line)[:6] for line in lines] == [
        ["accelerate", "launch", "--num_processes", "2", "--main_process_port", port] for port in ("29501", "29502")
    ]


@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        ("beta=0, 0.1", ["0", "0.1"]),
        ("reward-weights=[1,0],[1, 0.5]", ["[1,0]", "[1, 0.5]"]),
        ("reward_kwargs={a: {b: [1,2], c: 3}},null", ["{a: {b: [1,2], c: 3}}", "null"]),
        ("system_prompt=\"Think, then say\",Don't,'',a=b", ["Think, then say", "Don't", "", "a=b"]),
        ("assistant_prefill=\\boxed{,So", ["\\boxed{", "So"]),
        ("model_name_or_path=../a/b,.._a_b,.. a b", ["../a/b", ".._a_b", ".. a b"]),
        (f"system_prompt={'x' * 300}a,{'x' * 300}b", ["x" * 300 + "a", "x" * 300 + "b"]),
    ],
)
def test_each_value_is_an_arm_with_a_folder_of_its_own(sweep, values):
    arms = plan_arms([Path("a.yaml")], [sweep], [])
    assert [arm.overrides[0].partition("=")[2] for arm in arms] == values
    assert len({arm.folder for arm in arms}) == len(values)
    assert all(len(arm.folder.parts) == 1 and len(arm.folder.name) < 200 for arm in arms)


def test_an_arm_keeps_its_folder_in_a_larger_comparison():
    small = plan_arms([Path("a.yaml")], ["x=1", "y=2"], [])
    large = plan_arms([Path("a.yaml"), Path("b.yaml")], ["y=2,3", "x=1"], [])
    assert [arm.name for arm in small + large] == ["x=1,y=2", "a,y=2,x=1", "a,y=3,x=1", "b,y=2,x=1", "b,y=3,x=1"]
    assert small[0].folder == large[0].folder


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--sweep", "beta"], "KEY=A,B"),
        (["--sweep", "seed=1,2"], "--seeds"),
        (["--sweep", "beta=0,,1"], "missing"),
        (["--sweep", "beta=0,0"], "twice"),
        (["--sweep", "beta=0,1", "--beta", "2"], "twice"),
        (["--sweep", "reward_weights=[1,0"], "never closed"),
        (["--sweep", "bta=0,1"], "beta"),
        (["--sweep", "beta=0,high"], "high"),
        (["--launcher", "acelerate launch"], "no program 'acelerate'"),
    ],
)
def test_a_faulty_sweep_is_refused_before_anything_starts(place, recipe, words, complaint):
    outcome = place.main("compare", "a.yaml", *words)
    assert (outcome.status, complaint in outcome.err) == (2, True)
    assert not Path("runs").exists()


def test_each_job_gets_gpus_of_its_own():
    def shares(environment, jobs, gpus, launches):
        return [
            share.get("CUDA_VISIBLE_DEVICES") for share in share_machine(environment, jobs, gpus, launches=launches)
        ]

    assert shares({}, 3, 8, False) == ["0", "1", "2"]
    assert shares({"CUDA_VISIBLE_DEVICES": "7,2,5,3,1"}, 2, 5, True) == ["7,2", "5,3"]
    assert shares({}, 2, 0, False) == [None, None]
    with pytest.raises(UserError, match="Lower --jobs"):
        shares({}, 3, 2, False)


def test_a_port_is_added_only_for_a_launcher_that_takes_one():
    assert Launcher(("torchrun",)).command(["train"], 5)[:3] == ["torchrun", "--master_port", "5"]
    assert "5" not in Launcher(("srun", "-n1")).command(["train"], 5)
    assert " 5 " not in Launcher(("accelerate", "launch", "--main_process_port=7")).line(["train"], 5)
