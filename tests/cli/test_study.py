"""The recipes of the study are valid, and give every method of a task the same start and number of samples."""

from pathlib import Path

import pytest

from maxent_grpo.checks.settings import resolve
from maxent_grpo.recipe.reading import load_recipe

STUDY = Path(__file__).parents[2] / "study"
SHARED = (
    "model_name_or_path",
    "dataset_name",
    "max_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_completion_length",
    "dynamic_sampling_rounds",
    "max_eval_samples",
    "num_generations_eval",
)


@pytest.mark.parametrize(
    ("task", "bundled"),
    [
        ("numbers", ["numbers-dr-grpo", "numbers-explore"]),
        ("countdown", []),
        ("modebench-graph", ["modebench-graph"]),
        ("modebench-countdown", ["modebench-countdown"]),
        ("countdown-steps", ["countdown-steps"]),
    ],
)
def test_methods_share_their_start_and_budget(task, bundled):
    sources = [*bundled, *(str(arm) for arm in (STUDY / task).glob("*.yaml") if arm.stem != "no-start")]
    recipes = [resolve(load_recipe(source, [])).to_recipe() for source in sources]
    assert len(recipes) >= 6
    assert len({tuple(recipe[key] for key in SHARED) for recipe in recipes}) == 1
