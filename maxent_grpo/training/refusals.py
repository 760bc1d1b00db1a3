"""Options that cannot be honoured for a model. None needs its weights, so `check` refuses what the trainer does."""

from typing import Any

from maxent_grpo.config import GRPOConfig
from maxent_grpo.errors import UserError
from maxent_grpo.training.obstacles import Obstacles, uses_engine
from maxent_grpo.training.path import Vocabulary


def check_reference(options: GRPOConfig, *, adapted: bool) -> None:
    if options.sync_ref_model and not options.method.is_native and (adapted or options.policy_type == "embeddings"):
        raise UserError("sync_ref_model needs a second whole model. Use maxent_reference_ema_enabled instead.")
    if adapted and options.maxent_reference_ema_enabled and options.reference_model_name_or_path:
        raise UserError(
            "Under PEFT the EMA averages the adapter, which reference_model_name_or_path lacks. Remove one of the two."
        )


def check_vocabulary(options: GRPOConfig, vocabulary: Vocabulary) -> None:
    if vocabulary.masked_size and uses_engine(options):
        raise UserError(
            f"maxent_mask_invalid_vocab cannot be applied by {'vLLM' if options.use_vllm else 'continuous batching'}, "
            f"and this model has {vocabulary.output_size - vocabulary.size} columns that its tokenizer lacks. Set "
            "maxent_mask_invalid_vocab: false. Invalid ids are then left out of the loss, and counted."
        )


def check_images(options: GRPOConfig) -> None:
    if options.dynamic_sampling_rounds or (options.regroups_steps and options.world_size > 1):
        raise UserError(
            "Rows with images cannot move between batches or ranks. Remove dynamic_sampling_rounds, and under "
            "listwise keep steps_per_generation at gradient_accumulation_steps."
        )


def check_chat_template(options: GRPOConfig, tokenizer: Any) -> None:
    if options.environment is not None and tokenizer.chat_template is None:
        raise UserError("environment needs a chat template, and this tokenizer has none. Set chat_template.")


def check_fast_path(options: GRPOConfig, obstacles: Obstacles) -> None:
    if options.fast_path == "always" and (reason := next(filter(None, obstacles), None)):
        raise UserError(f"fast_path: always cannot be exact for this model, because {reason}. Use fast_path: auto.")


def checked_mask_id(options: GRPOConfig, tokenizer: Any, vocabulary: Vocabulary) -> int:
    mask_id = tokenizer.mask_token_id if options.mask_token_id is None else options.mask_token_id
    if mask_id is None or mask_id >= vocabulary.output_size:
        raise UserError(
            f"policy_type: masked_diffusion needs the model's mask token. Set mask_token_id (now {mask_id})."
        )
    return mask_id
