"""A reward function is handed only its own rows, and told of the columns that it lacks."""

import asyncio

import pytest

from maxent_grpo.rewards.guard import RewardError, call_async_reward, call_reward
from maxent_grpo.tasks.countdown import countdown_reward

BATCH = {"completions": ["a", "bb", "ccc"], "level": [1, None, 3], "skip_rewards": [None, ["mine"], ["other"]]}


def mine(completions, level, log_extra, **kwargs):
    log_extra("seen", completions)
    return [len(text) * factor for text, factor in zip(completions, level, strict=True)]


async def mine_async(**kwargs):
    return mine(**kwargs)


def test_other_rows_get_none_and_logged_columns_stay_in_line():
    logged = []
    batch = BATCH | {"log_extra": lambda *entry: logged.append(entry)}
    assert call_reward(mine, "mine", batch, None) == [1, None, 9]
    assert asyncio.run(call_async_reward(mine_async, "mine", batch, None)) == [1, None, 9]
    assert logged == [("seen", ["a", None, "ccc"])] * 2


def test_a_function_with_no_rows_is_not_called_and_a_wrong_count_is_caught():
    assert call_reward(lambda **_: 1 / 0, "mine", BATCH | {"skip_rewards": [["mine"]] * 3}, None) == [None] * 3
    with pytest.raises(RewardError, match="returned 3 rewards for 2 completions"):
        call_reward(lambda **_: [0, 0, 0], "mine", BATCH, None)


def test_columns_that_a_function_needs_are_named():
    with pytest.raises(RewardError, match=r"needs the columns numbers, operands, operators.* given .*nums") as caught:
        call_reward(countdown_reward, "countdown", {"completions": ["1+2"], "nums": [[1, 2]], "target": [3]}, None)
    assert "kwargs" not in str(caught.value)
