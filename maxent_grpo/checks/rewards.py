"""The reward functions that a recipe names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment
from trl.trainer.utils import get_callable_name

from maxent_grpo.checks.settings import Settings
from maxent_grpo.errors import UserError
from maxent_grpo.recipe.options import CommandOptions
from maxent_grpo.rewards import lengths
from maxent_grpo.rewards.registry import load_rewards

Reward = Callable[..., Any] | str

_NEED_GOLD = ("accuracy_reward", "accuracy_strict_reward", "length_reward", "cosine_scaled_reward")
_RUN_CODE = ("code", "binary_code", "ioi_code", "cf_code", "code_format")


@dataclass(frozen=True)
class Rewards:
    """The functions of training and of evaluation. A text is a reward model's id."""

    train: list[Reward]
    eval: list[Reward]


def load_recipe_rewards(settings: Settings) -> Rewards:
    command, config = settings.command, settings.config
    train = _load("reward_funcs", command.reward_funcs or [], settings)
    if not train and config.environment is None:
        raise UserError("reward_funcs is empty, so there is nothing to learn. Name a reward, such as accuracy.")
    _check_weights("reward_weights", config.reward_weights, command.reward_funcs or [])
    _check_weights(
        "eval_reward_weights", command.eval_reward_weights, command.eval_reward_funcs or command.reward_funcs
    )
    evaluation = _load("eval_reward_funcs", command.eval_reward_funcs, settings) if command.eval_reward_funcs else train
    return Rewards(train, evaluation)


def is_built_in(reward: Reward) -> bool:
    return not isinstance(reward, str) and reward.__module__.startswith(("maxent_grpo.", "trl."))


def need_gold(rewards: list[Reward]) -> bool:
    return any(
        callable(reward) and is_built_in(reward) and get_callable_name(reward) in _NEED_GOLD for reward in rewards
    )


def _check_weights(key: str, weights: list[float] | None, names: list[str] | None) -> None:
    if weights is not None and len(weights) != len(names or []):
        raise UserError(
            f"{key} has {len(weights)} weights for {len(names or [])} reward functions ({', '.join(names or [])}). "
            "Give one weight for each, or none."
        )


def _load(key: str, names: list[str], settings: Settings) -> list[Reward]:
    if refused := [name for name in names if name in _RUN_CODE]:
        raise UserError(
            f"{key}: open-r1's code rewards ({', '.join(refused)}) are not built in, because this package never runs "
            "what a model wrote. Name your own as file.py:function."
        )
    limit = settings.config.max_completion_length
    loaded = load_rewards(key, names, limit)
    return [_tuned(name, settings.command, limit) or reward for name, reward in zip(names, loaded, strict=True)]


def _tuned(name: str, options: CommandOptions, limit: int | None) -> Reward | None:
    """A length or repetition reward with the settings that open-r1's keys give it."""
    name = name.strip().lower().replace("-", "_").removesuffix("_reward")
    if name == "cosine" and limit:
        wrong = (options.cosine_min_value_wrong, options.cosine_max_value_wrong)
        right = (options.cosine_min_value_correct, options.cosine_max_value_correct)
        return lengths.cosine(options.cosine_max_len or limit, wrong + right)
    if name == "repetition_penalty":
        return get_repetition_penalty_reward(options.repetition_n_grams, options.repetition_max_penalty)
    if name == "soft_overlong_punishment" and limit:
        limit = options.max_completion_len or limit
        cache = limit // 5 if options.soft_punish_cache is None else options.soft_punish_cache
        return get_soft_overlong_punishment(limit, cache)
    return None
