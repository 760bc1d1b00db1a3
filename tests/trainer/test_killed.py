"""Real processes that are killed or signalled. `KILLS=20 pytest tests/trainer/test_killed.py` is the long form."""

import multiprocessing
import os
import random
import signal
import sys

import pytest
import transformers

from maxent_grpo.runs.checkpoints import latest_checkpoint
from tests.resumable import CYCLES, assert_same_end, resumable

OPTIONS = CYCLES | {"save_steps": 1, "save_total_limit": 1}
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def train(folder, saboteur, *args):
    trainer = resumable(folder, **OPTIONS)
    saboteur(trainer, *args)
    trainer.train()
    sys.exit(trainer.stop_signal)


def run_process(*args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.resumable"])
    process = context.Process(target=train, args=args)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def kill_in_a_save(trainer, step, count):
    """At the given one of the file operations in that step's save, which end with deleting the last checkpoint."""
    events = []

    def hook(event, args):
        if event in FILE_EVENTS and trainer.state.global_step >= step and not str(args[0]).endswith("METADATA"):
            events.append(event)
            if len(events) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def kill_in_a_step(trainer, step, count):
    calls = []

    def hook(*args):
        calls.extend([1] * (trainer.state.global_step >= step))
        if len(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.model.model.norm.register_forward_hook(hook)


def send(trainer, number):
    class Send(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                os.kill(os.getpid(), number)

    trainer.args.save_strategy = "no"
    trainer.add_callback(Send())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    resumable(folder, **OPTIONS).train()
    return folder


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILLS", "4"))))
def test_a_killed_run_resumes_to_the_same_end(tmp_path, unbroken, seed):
    rng = random.Random(seed)
    moment = (
        (kill_in_a_step, rng.randint(1, 8), rng.randint(1, 6))
        if seed % 2
        else (kill_in_a_save, rng.randint(2, 12), rng.randint(1, 50))
    )
    assert run_process(tmp_path, *moment) == -signal.SIGKILL
    resumable(tmp_path, **OPTIONS).train(resume_from_checkpoint=True)
    assert_same_end(tmp_path, unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_and_saves(tmp_path, unbroken, number):
    assert run_process(tmp_path, send, number) == number
    assert latest_checkpoint(tmp_path).name == "checkpoint-3"
    resumable(tmp_path, **OPTIONS).train(resume_from_checkpoint=True)
    assert_same_end(tmp_path, unbroken)
