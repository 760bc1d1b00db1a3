"""In a folder from before runs kept a record, only what is certainly the run's is cleared."""

import json

import pytest
import yaml

from maxent_grpo.runs.history import clear_run

OPTIONS = {"objective": "grpo", "maxent_tau": 0.1, "adam_epsilon": 1e-8, "dataloader_pin_memory": True}
STATE = {"format_version": 1, "method": "Stable GRPO", "status": "finished", "step": 2}
LOGS = ["metrics.jsonl", "evaluations/eval_step_000002.json", "completions/completions_00001.parquet"]
WHOLE = ["model.safetensors", "config.json", "generation_config.json"]
ADAPTER = ["adapter_model.safetensors", "adapter_config.json"]
SAVED = ["training_args.bin", "tokenizer.json", "tokenizer_config.json", "merges.txt"]
THEIRS = ["README.md", "report.html", "vocab.txt", "model_best.safetensors", "evaluations/mine_step_2.json"]
THEIRS += ["checkpoint-2/README.md", "checkpoint-2/model.gguf", "checkpoint-9/trainer_state.json"]


def fill(folder, names, content="{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def left(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "ours", "theirs"),
    [({}, WHOLE + SAVED, []), ({"use_peft": True}, ADAPTER + SAVED, WHOLE), ({}, [], WHOLE)],
    ids=["whole model", "adapter, which the user has merged", "a script that saved the model by itself"],
)
def test_the_users_files_stay(tmp_path, options, ours, theirs):
    listed = {"model.safetensors": 2, "merges.txt": 2, "trainer_state.json": 2}
    fill(
        tmp_path, [*LOGS, *ours, *THEIRS, *theirs, *(f"checkpoint-2/{name}" for name in [*listed, "training_args.bin"])]
    )
    fill(tmp_path, ["checkpoint-2/maxent_state.json"], json.dumps({"format_version": 1, "files": listed}))
    fill(tmp_path, ["run.json"], json.dumps(STATE))
    fill(tmp_path, ["recipe.yaml"], yaml.safe_dump(OPTIONS | options))
    clear_run(tmp_path)
    assert left(tmp_path) == {*THEIRS, *theirs}


def test_another_programs_folder_is_left_whole(tmp_path):
    names = {*LOGS, *WHOLE, *SAVED, *THEIRS, "run.json", "recipe.yaml"}
    fill(tmp_path, names)
    clear_run(tmp_path)
    assert left(tmp_path) == names


def test_nothing_outside_the_folder_is_reached_through_a_list_or_a_link(tmp_path):
    state = json.dumps({"format_version": 1, "files": {"model.safetensors": 2, "../../notes.txt": 2}})
    fill(tmp_path, ["notes.txt", "kept/model.safetensors"])
    fill(tmp_path, ["kept/maxent_state.json", "run/checkpoint-1/maxent_state.json"], state)
    (tmp_path / "run/checkpoint-2").symlink_to(tmp_path / "kept")
    clear_run(tmp_path / "run")
    assert left(tmp_path) == {"notes.txt", "kept/model.safetensors", "kept/maxent_state.json"}
