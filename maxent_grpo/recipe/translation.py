"""Older keys and values that stand for several of today's options, or for a part of one."""

from dataclasses import dataclass, field
from typing import Any

from maxent_grpo.recipe.coerce import mapping
from maxent_grpo.recipe.legacy import RENAMED_REWARDS

# The keys that are read with a type of their own and then translated away.
TYPES: dict[str, Any] = {"vllm_stop_sequences": list[str] | None, "vllm_include_stop_str_in_output": bool | None}

_R1_DIALOGUE = (
    "A user asks a question and an assistant answers it. The assistant first works the problem out between <think> and "
    "</think>, and then gives the final answer between <answer> and </answer>.\nUser: {prompt}\nAssistant: <think>"
)
# What each of the original MaxEnt-GRPO's named templates sets. Options that the recipe sets itself are kept.
_TEMPLATES: dict[str, dict[str, Any]] = {
    "no": {"use_chat_template": False},
    "qwen_math": {"system_prompt": r"Please reason step by step, and put your final answer within \boxed{}."},
    "r1": {"use_chat_template": False, "prompt_template": _R1_DIALOGUE},
}


@dataclass
class Translation:
    """The options under today's names, a phrase for each thing that was translated, and what may differ."""

    values: dict[str, Any]
    meanings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def translate(values: dict[str, Any], written_names: set[str]) -> Translation:
    """`values` are those of a whole recipe, with its parents and overrides. `written_names` are their keys as typed."""
    result = Translation(dict(values))
    _rename_rewards(result)
    _expand_template(result)
    if stops := result.values.pop("vllm_stop_sequences", None):
        _add_stop_strings(result, stops)
        result.meanings.append("vllm_stop_sequences -> stop_strings in generation_kwargs")
    stops_at_text = "stop_strings" in mapping(result.values.get("generation_kwargs"))
    if result.values.pop("vllm_include_stop_str_in_output", None) is False and stops_at_text:
        result.warnings.append(
            "vllm_include_stop_str_in_output: a completion always keeps the stop string that ends it."
        )
    if "vllm_url" in written_names and "vllm_mode" not in values:
        result.values["vllm_mode"] = "server"
    return result


def _rename_rewards(result: Translation) -> None:
    def today(name: str) -> str:
        if name in RENAMED_REWARDS and (meaning := f"{name} -> {RENAMED_REWARDS[name]}") not in result.meanings:
            result.meanings.append(meaning)
        return RENAMED_REWARDS.get(name, name)

    for key in ("reward_funcs", "eval_reward_funcs", "reward_kwargs", "correctness_reward"):
        match result.values.get(key):
            case str(name):
                result.values[key] = today(name)
            case list(names):
                result.values[key] = [today(name) for name in names]
            case dict(by_name):
                result.values[key] = {today(name): value for name, value in by_name.items()}


def _expand_template(result: Translation) -> None:
    name = str(result.values.get("prompt_template")).strip().lower()
    name = "no" if name == "false" else name  # what a YAML 1.1 tool writes back for `no`
    if name not in _TEMPLATES:
        return
    del result.values["prompt_template"]
    own = {key: value for key, value in result.values.items() if value is not None or key not in _TEMPLATES[name]}
    result.values = _TEMPLATES[name] | own
    result.meanings.append(f"prompt_template: {name} -> {' and '.join(_TEMPLATES[name])}")
    if name == "r1":
        _add_stop_strings(result, ["</answer>"])
    if name != "no":
        result.warnings.append(
            f"prompt_template: the wording of {name} is this package's, and may differ from the original's. `check` "
            "shows it. To repeat an older run word for word, write its template out."
        )


def _add_stop_strings(result: Translation, stops: list[str]) -> None:
    options = mapping(result.values.get("generation_kwargs"))
    known = options.get("stop_strings") or []
    known = known if isinstance(known, list) else [known]
    result.values["generation_kwargs"] = options | {"stop_strings": list(dict.fromkeys(known + stops))}
