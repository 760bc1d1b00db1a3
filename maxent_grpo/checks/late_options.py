"""Try the options that the libraries first look at when the weights have loaded."""

from difflib import get_close_matches

import torch
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import GenerationConfig, get_scheduler
from trl import ModelConfig, get_peft_config

from maxent_grpo.config import GRPOConfig
from maxent_grpo.errors import as_user_error
from maxent_grpo.recipe.coerce import mapping

_TRIAL_STEPS = 10**9


def check_late_options(config: GRPOConfig, model: ModelConfig) -> list[str]:
    """Raise what the libraries would raise later, and return warnings for what they would ignore."""
    schedule = "lr_scheduler_type and lr_scheduler_kwargs make no schedule. Correct one of them: "
    with as_user_error(schedule, TypeError, ValueError, ZeroDivisionError):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate)
        get_scheduler(config.lr_scheduler_type, optimizer, 0, _TRIAL_STEPS, mapping(config.lr_scheduler_kwargs))
    with as_user_error("use_peft: the lora_ options make no adapter. ", ValueError):
        get_peft_config(model)
    if config.push_to_hub and config.hub_model_id:
        with as_user_error("hub_model_id must have the form namespace/name. ", HFValidationError):
            validate_repo_id(config.hub_model_id)
    return [] if config.use_vllm else _unknown_generation_keys(config)


def _unknown_generation_keys(config: GRPOConfig) -> list[str]:
    """Only warnings, since a model's own code may read keys of its own."""
    known = list(vars(GenerationConfig()))
    warnings = []
    for key in config.generation_kwargs or {}:
        if key not in known:
            hint = "".join(f" Did you mean {nearest}?" for nearest in get_close_matches(key, known, n=1))
            warnings.append(f"generation_kwargs: transformers has no setting {key}, and may ignore it.{hint}")
    return warnings
