"""Keys from open-r1, from older TRL and transformers, and from older MaxEnt-GRPO recipes."""

from typing import Any

from maxent_grpo.errors import UserError
from maxent_grpo.recipe.coerce import as_boolean, is_null
from maxent_grpo.recipe.yaml_text import Raw

RENAMED = {
    "clip_range": "epsilon",
    "clip_range_high": "epsilon_high",
    "dataset_config_name": "dataset_config",
    "dataset_configs": "dataset_config",
    "dataset_test_split": "eval_dataset_split",
    "eval_before_train": "eval_on_start",
    "evaluation_strategy": "eval_strategy",
    "gen_temperature": "temperature",
    "gen_top_k": "top_k",
    "gen_top_p": "top_p",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "grpo_loss_type": "loss_type",
    "hub_model_revision": "hub_revision",
    "no_cuda": "use_cpu",
    "ppo_clip_range": "epsilon",
    "push_to_hub_token": "hub_token",
    "torch_dtype": "dtype",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "vllm_max_model_len": "vllm_max_model_length",
    "wandb_log_unique_prompts": "log_unique_prompts",
    "warmup_ratio": "warmup_steps",
}

# Gone from TRL and transformers, and honoured here under the old name.
KEPT = {
    "max_prompt_length": "longer rows are dropped",
    "wandb_entity": "WANDB_ENTITY",
    "wandb_project": "WANDB_PROJECT",
    "wandb_run_group": "WANDB_RUN_GROUP",
}

# None of these changes what is trained.
IGNORED = {
    *("benchmarks", "callbacks", "overwrite_hub_revision", "push_to_hub_revision"),
    *("dataset_num_proc", "preprocessing_num_workers", "gradient_checkpointing_use_reentrant", "ignore_bias_buffers"),
    *("logging_dir", "overwrite_output_dir", "save_safetensors", "use_liger_loss", "use_mps_device"),
    *("fp16_backend", "fp16_opt_level", "half_precision_backend", "jit_mode_eval", "past_index", "ray_scope"),
    *("include_inputs_for_metrics", "include_tokens_per_second", "torchdynamo", "tpu_num_cores", "use_ipex"),
    *("vllm_device", "vllm_dtype", "vllm_enable_prefix_caching", "vllm_enforce_eager"),
    # Settings of open-r1's code rewards, which are refused where `reward_funcs` names them.
    *("code_eval_scoring_mode", "code_eval_test_batch_size", "code_language", "code_provider", "ioi_provider"),
    *("e2b_router_url", "morph_router_url", "parallel_code_exec_per_proc"),
}

# These would change what is trained, so they are refused unless switched off.
_REFUSED = {
    "adafactor": "Use `optim: adafactor`.",
    "dataset_mixer": "Mix the data sets beforehand, and name the result in dataset_name.",
    "dataset_mixture": "Mix the data sets beforehand, and name the result in dataset_name.",
    "dataset_streaming": "Remove it to load the whole set, or pass an IterableDataset to GRPOTrainer from Python.",
    "datasets": "Name one data set in dataset_name.",
    "group_by_length": "GRPO orders its own batches. Remove it.",
    "reward_model_name_or_path": "Put the model's id in reward_funcs.",
}


def is_ignored(key: str, raw: Raw) -> bool:
    """Whether the key does nothing here. One that would change training and cannot be honoured is an error."""
    if key in _REFUSED and not (is_null(raw) or (isinstance(raw, str) and as_boolean(raw) is False)):
        raise UserError(f"{key} is not supported. {_REFUSED[key]}")
    return key in IGNORED or key in _REFUSED


def unwrap(key: str, raw: Raw) -> Raw:
    """open-r1 once took a list of configurations, and only ever used it for one."""
    return raw[0] if key == "dataset_configs" and isinstance(raw, list) and len(raw) == 1 else raw


def convert(key: str, value: Any) -> Any:
    """The value under today's name, where its meaning changed with the name."""
    if key != "warmup_ratio":
        return value
    if not 0 <= value <= 1:
        raise UserError(f"warmup_ratio: {value} is out of range. It must be >= 0 and <= 1.")
    return min(value, 1 - 1e-9)  # warmup_steps reads 1 as one step, and anything below it as a share
