"""TRL's `tools`, `environment_factory` and `rollout_func`, as a recipe names them."""

import copy
import inspect
from typing import Any

from transformers.utils import get_json_schema
from trl.chat_template_utils import add_response_schema, supports_tool_calling

from maxent_grpo.errors import UserError, as_user_error
from maxent_grpo.importing import load_callable
from maxent_grpo.recipe.options import CommandOptions


def agent_arguments(options: CommandOptions) -> dict[str, Any]:
    """The trainer's arguments for those of the three that the recipe sets."""
    arguments: dict[str, Any] = {}
    if options.tools:
        arguments["tools"] = [load_callable("tools", name) for name in options.tools]
    if isinstance(options.environment_factory, dict):
        arguments["environment_factory"] = dict(zip(options.environment_factory, _factories(options), strict=True))
    elif options.environment_factory:
        arguments["environment_factory"] = _factories(options)[0]
    if options.rollout_func:
        arguments["rollout_func"] = load_callable("rollout_func", options.rollout_func)
    return arguments


def has_own_reward(options: CommandOptions) -> bool:
    """Whether an environment may pay. What a function builds is not known until the trainer calls it."""
    return any(not inspect.isclass(factory) or hasattr(factory, "get_reward") for factory in _factories(options))


def tool_schemas(options: CommandOptions) -> list[dict[str, Any]]:
    """What the chat template is told of the tools and the environments' methods. No environment is built for it."""
    functions = [("tools", load_callable("tools", name)) for name in options.tools or []]
    for factory in filter(inspect.isclass, _factories(options)):
        methods = dict(inspect.getmembers(factory, inspect.isfunction))
        if "reset" not in methods:
            raise UserError(f"environment_factory: {factory.__name__} needs a method `reset(self, **row)`.")
        public = [name for name in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
        functions += [("environment_factory", methods[name]) for name in public]
    schemas = []
    for key, function in functions:
        advice = "The model is told of a tool by its type hints and its docstring, which needs an `Args:` section."
        with as_user_error(f"{key}: {advice} ", Exception):
            schemas.append(get_json_schema(function))
    return schemas


def check_tool_use(options: CommandOptions, tokenizer: Any, prompts: list[Any]) -> None:
    """Refuse a chat template that cannot carry tool calls, and `prompts` (one of each set) that bypass the template."""
    key = "tools" if options.tools else "environment_factory" if options.environment_factory else None
    if key is None or tokenizer is None:
        return
    remedy = "Use a model that was trained to call tools, such as Qwen3, or give its template as chat_template."
    if not tokenizer.chat_template or not supports_tool_calling(tokenizer):
        raise UserError(f"{key}: the model's chat template cannot hold tool calls. {remedy}")
    if not (getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)):
        with as_user_error(f"{key}: TRL cannot read tool calls in this chat template. {remedy} ", ValueError):
            add_response_schema(copy.copy(tokenizer))
    if any(isinstance(prompt, str) for prompt in prompts):
        raise UserError(f"{key} needs conversations. Remove the prefill, and leave use_chat_template on.")


def _factories(options: CommandOptions) -> list[Any]:
    given = options.environment_factory
    names = list(given.values()) if isinstance(given, dict) else [given] if given else []
    return [load_callable("environment_factory", name) for name in names]
