"""What TRL calls things."""

from typing import Any

from torch import nn
from trl.trainer.utils import get_callable_name, get_config_model_id


def reward_name(reward: Any) -> str:
    """The name under which a reward function, a reward model or its id is logged."""
    if isinstance(reward, nn.Module | str):
        model: Any = reward
        return (reward if isinstance(reward, str) else get_config_model_id(model.config)).split("/")[-1]
    return get_callable_name(reward)
