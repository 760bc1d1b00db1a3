"""Rewards that ask for the answer to be marked in one way."""

from collections.abc import Sequence
from typing import Any

from maxent_grpo.rewards.accuracy import accuracy_reward
from maxent_grpo.rewards.boxes import find_boxes
from maxent_grpo.rewards.replies import reply_texts

_TAGGED = r"(?is)<answer>((?:(?!</?answer>).)*+)</answer>"


def accuracy_tagged_reward(completions: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """As `accuracy_reward`, but only what stands in `<answer>` tags is graded."""
    return accuracy_reward(completions, **kwargs | {"answer_pattern": _TAGGED})


vars(accuracy_tagged_reward).update(is_correctness=True, mode_key="answer")


def missing_box_penalty_reward(completions: Sequence[Any], *, penalty: float = -0.05, **kwargs: Any) -> list[float]:
    r"""`penalty` for a completion without a `\boxed{}` that holds something, else 0."""
    return [0.0 if find_boxes(reply) else penalty for reply in reply_texts(completions, kwargs)]
