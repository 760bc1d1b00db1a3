"""The examples of docs/core.md."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, AsyncRolloutLoop, RolloutGroup


@pytest.fixture(scope="module")
def page():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/core.md").read_text(), re.S):
        exec(example, names)
    return names


def test_the_first_example_gives_what_its_comment_says(page):
    assert page["advantages"].tolist() == [[0, 0, 0.5, -0.5]]


def test_the_async_trainer_s_hook(page):
    assert AsyncGRPOTrainer.loop_cls is AsyncRolloutLoop
    assert callable(AsyncRolloutLoop.compute_advantages)
    group = RolloutGroup(**dict.fromkeys(field.name for field in fields(RolloutGroup)))
    group.completions = [[{"role": "assistant", "content": text}] for text in ("Pear", "fig", "pear ", "bus", "?")]
    group.rewards = np.array([1, 1, 1, 0, np.nan])
    assert page["RarityTrainer"].loop_cls.compute_advantages(None, group).tolist() == [0, 0.5, 0, -0.5, 0]


def test_verl_s_layout_with_the_rows_of_two_prompts_mixed(page):
    rewards = torch.tensor([[0.0, 1], [0, 1], [0, 0], [1, 0]])
    mask = torch.tensor([[1, 1], [1, 1], [1, 0], [1, 0]])
    advantages, _ = page["maxrl"](rewards, mask, index=np.array(["q", "p", "q", "p"], dtype=object), config=None)
    torch.testing.assert_close(advantages, torch.tensor([[1.0, 1], [0, 0], [-1, 0], [0, 0]]))
