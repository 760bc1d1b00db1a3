"""What changes between a stop and a resume is used, refused or named: never passed over in silence."""

import json
import logging
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from datasets import Dataset

from maxent_grpo.errors import UserError
from tests.resumable import assert_resumes_exactly
from tests.support import StopAfter, logged, make_trainer, sampled, tiny_model, weights

OPTIONS = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 4, "max_completion_length": 4}
OPTIONS |= {"save_strategy": "steps", "save_steps": 1, "lr_scheduler_type": "linear"}


def build(folder, data=None, **options):
    return make_trainer(folder, tiny_model(), sampled() | (data or {}), **OPTIONS | options)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    trainer = build(folder)
    trainer.add_callback(StopAfter(2))
    trainer.train()
    return folder


@pytest.fixture
def run(stopped, tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    return shutil.copytree(stopped, tmp_path / "run")


def resumed(folder, data=None, **options):
    trainer = build(folder, data, **options)
    trainer.train(resume_from_checkpoint=True)
    return trainer


def steps_logged(folder):
    events = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [event["step"] for event in events if "loss" in event]


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [0.005, 0.0025]),
        ({"learning_rate": 0.1}, [0.05, 0.025]),
        ({"lr_scheduler_type": "constant"}, [0.01, 0.01]),
        ({"max_steps": 5}, [0.006, 0.004, 0.002]),
    ],
)
def test_the_new_schedule_trains_from_the_first_step_on(run, options, rates):
    assert logged(resumed(run, **options), "learning_rate") == pytest.approx([0.01, 0.0075, *rates])


def test_a_new_learning_rate_scales_the_step(run, tmp_path):
    start, other = weights(tiny_model().from_pretrained(run / "checkpoint-2")), shutil.copytree(run, tmp_path / "other")
    same, tenfold = resumed(run, max_steps=3), resumed(other, max_steps=3, learning_rate=0.1)
    torch.testing.assert_close(weights(tenfold.model) - start, 10 * (weights(same.model) - start), atol=1e-5, rtol=1e-3)


def test_so_do_the_optimizers_other_settings(run):
    group = resumed(run, weight_decay=0.3, adam_beta2=0.9, adam_epsilon=1e-6).optimizer.param_groups[0]
    assert (group["weight_decay"], group["betas"][1], group["eps"]) == (0.3, 0.9, 1e-6)


def test_another_kind_of_optimizer_is_refused(run):
    with pytest.raises(UserError, match=r"optim.*adamw_torch"):
        resumed(run, optim="sgd")


def test_a_new_save_interval_is_used(run):
    resumed(run, save_steps=4)
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2", "checkpoint-4"]


def test_another_number_of_prompts_per_step_is_refused_by_epochs_and_named_by_steps(run, caplog):
    doubled = {"gradient_accumulation_steps": 2 * build(run).args.gradient_accumulation_steps}
    before = (run / "run.json").read_text()
    with pytest.raises(UserError, match="prompts"):
        resumed(run, max_steps=-1, num_train_epochs=2, **doubled)
    assert (run / "run.json").read_text() == before
    resumed(run, **doubled)
    assert "skipped or repeated" in caplog.text


@pytest.mark.parametrize("changed", [False, True])
def test_other_training_rows_get_a_warning(run, caplog, changed):
    rows = sampled()["train_dataset"].to_list()
    rows[-1]["prompt"] += "?" * changed
    resumed(run, {"train_dataset": Dataset.from_list(rows)})
    assert ("training data differs" in caplog.text) == changed


@pytest.mark.parametrize(("step", "batch"), [(2, 8), (4, 8), (6, 8), (9, 8), (5, 12)])
def test_a_shuffled_stream_resumes_exactly_in_any_pass(tmp_path, step, batch):
    def streamed(folder):
        data = {"train_dataset": sampled()["train_dataset"].to_iterable_dataset(num_shards=2)}
        sizes = {"per_device_train_batch_size": batch // 2, "gradient_accumulation_steps": 2}
        return build(folder, data, shuffle_dataset=True, max_steps=11, save_steps=100, **sizes)

    assert_resumes_exactly(streamed, tmp_path, step)


@pytest.mark.parametrize(("name", "share"), [("model.safetensors", 0.5), ("optimizer.pt", 1.0), ("scheduler.pt", 0.1)])
def test_a_file_overwritten_with_zeros_is_passed_over_and_set_aside(run, caplog, name, share):
    path = run / "checkpoint-2" / name
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * (1 - share))].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match=f"{name} is damaged"):
        build(run).train(resume_from_checkpoint=str(path.parent))
    resumed(run)
    assert f"{name} is damaged" in caplog.text
    assert path.read_bytes() == content
    assert (run / "abandoned/1/checkpoint-2" / name).exists()


def test_lines_that_name_no_step_are_passed_over_and_lost_ones_restored(run):
    first, *_ = (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text(
        first + '\n{"note": "mine"}\n[1]\n{"step": null, "loss": 1}\n{"step": "x"}\n{"lo'
    )
    resumed(run)
    assert steps_logged(run) == [1, 2, 3, 4]


def test_a_fresh_start_in_a_used_folder_does_not_later_resume_the_old_run(run):
    trainer = build(run)
    trainer.add_callback(StopAfter(1))
    trainer.train()
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-1"]
    assert (run / "abandoned/1/checkpoint-2/optimizer.pt").exists()


def test_the_users_own_recipe_is_not_replaced(tmp_path):
    (tmp_path / "recipe.yaml").write_text("objective: grpo")
    with pytest.raises(UserError, match=r"recipe\.yaml"):
        build(tmp_path).train()
    assert (tmp_path / "recipe.yaml").read_text() == "objective: grpo"


@pytest.mark.parametrize("name", ["rich_completions", "metrics.jsonl", "completions_"])
def test_a_log_that_cannot_be_written_does_not_cost_the_run(tmp_path, monkeypatch, caplog, name):
    trainer = build(tmp_path, rich_log_completions=True, log_completions=True, num_completions_to_print=0)

    def full_for_a_while(real):
        def call(*args, **kwargs):
            names = [Path(arg).name.lstrip(".") for arg in args if isinstance(arg, str | Path)]
            writes = "rb" not in (*args[-1:], kwargs.get("mode"))
            if trainer.state.global_step in (2, 3) and writes and any(each.startswith(name) for each in names):
                raise OSError(28, "No space left on device")
            return real(*args, **kwargs)

        return call

    monkeypatch.setattr(Path, "open", full_for_a_while(Path.open))
    monkeypatch.setattr(pyarrow.parquet, "write_table", full_for_a_while(pyarrow.parquet.write_table))
    trainer.train()
    assert (tmp_path / "checkpoint-4").exists()
    assert "No space left on device" in caplog.text
    assert steps_logged(tmp_path) == [1, 2, 3, 4]


def with_a_pool(completions, **kwargs):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        workers = multiprocessing.active_children()
        lengths = pool.map(len, completions)
        os.kill(workers[0].pid, signal.SIGINT)
    assert not any(worker.is_alive() for worker in workers)
    return [float(length) for length in lengths]


def test_a_reward_may_use_a_pool_of_processes(tmp_path):
    trainer = build(tmp_path, {"reward_funcs": with_a_pool})
    trainer.train()
    assert (trainer.state.global_step, trainer.stop_signal) == (4, None)


def test_the_best_model_is_the_one_with_the_highest_reward_unless_a_metric_is_named(tmp_path, caplog):
    def peaks_at_two(completions, trainer_state, **kwargs):
        return [float(len(text) % 2) - 5 * abs(trainer_state.global_step - 2) for text in completions]

    caplog.set_level(logging.INFO, "maxent_grpo")
    (tmp_path / "checkpoint-7").mkdir()
    (tmp_path / "checkpoint-7/notes.txt").write_text("mine")
    data = {"reward_funcs": peaks_at_two, "eval_dataset": sampled()["train_dataset"].select(range(2))}
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 1}
    with pytest.warns(UserWarning, match="highest eval_reward"):
        trainer = build(tmp_path, data, **options)
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert "eval_reward" in caplog.text
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-7"]
    assert build(tmp_path, data, metric_for_best_model="loss", **options).args.greater_is_better is False
