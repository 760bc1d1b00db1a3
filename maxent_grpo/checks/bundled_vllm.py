"""The bundled GPU recipes prefer vLLM. A recipe that only inherits that must still run where vLLM cannot serve it."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from maxent_grpo.checks.machine import has_accelerator
from maxent_grpo.recipe.coerce import mapping
from maxent_grpo.recipe.paths import bundled_recipes
from maxent_grpo.recipe.reading import Recipe

# What a bundled recipe sets for vLLM's sake.
_FOR_VLLM = ("use_vllm", "vllm_mode", "maxent_mask_invalid_vocab")


def without_unfit_vllm(recipe: Recipe, *, to_run: bool) -> tuple[Recipe, list[str]]:
    """The recipe, without those options if need be, and the warning. A user's own `use_vllm: true` always stands."""
    bundled = {path.resolve() for path in bundled_recipes().values()}
    inherited = [key for key in _FOR_VLLM if key in recipe.origins and _file_of(recipe, key) in bundled]
    if not recipe.values.get("use_vllm") or "use_vllm" not in inherited:
        return recipe, []
    if (reason := _conflict(recipe.values) or (_lack(recipe.values) if to_run else None)) is None:
        return recipe, []
    values = {key: value for key, value in recipe.values.items() if key not in inherited}
    origins = {key: origin for key, origin in recipe.origins.items() if key not in inherited}
    warning = f"Sampling without vLLM, which is slower on a GPU, because {reason}. use_vllm: false silences this."
    return replace(recipe, values=values, origins=origins), [warning]


def _file_of(recipe: Recipe, key: str) -> object:
    file = recipe.origins[key].file
    return file and file.resolve()


def _conflict(values: dict[str, Any]) -> str | None:
    is_narrowed = (values.get("top_p") or 1) < 1 or values.get("min_p")
    masks = values.get("maxent_mask_invalid_vocab")
    conflicts = {
        "environment": values.get("environment"),
        "policy_type": values.get("policy_type", "causal") != "causal",
        "generation_kwargs": mapping(values.get("generation_kwargs")).keys() - {"stop_strings"},
        "use_transformers_continuous_batching": values.get("use_transformers_continuous_batching"),
        "top_p or min_p without top_k": is_narrowed and not values.get("top_k"),
        "maxent_mask_invalid_vocab": values.get("objective") == "maxent_entropy" if masks is None else masks,
    }
    return next((f"it may not honour {name}" for name, applies in conflicts.items() if applies), None)


def _lack(values: dict[str, Any]) -> str | None:
    if values.get("use_cpu") or not has_accelerator():
        return "there is no GPU"
    return None if find_spec("vllm") else "it is not installed (pip install '.[vllm]')"
