"""Choose the policy that samples and scores, and say why when it has to be TRL's own path."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import trl
from transformers.generation import GenerationMixin, GenerationMode

from maxent_grpo.config import GRPOConfig
from maxent_grpo.errors import UserError
from maxent_grpo.policies.base import Policy, dropout_rates
from maxent_grpo.policies.causal import CausalPolicy, why_not_packable
from maxent_grpo.policies.diffusion import DiffusionPolicy
from maxent_grpo.policies.embeddings import EmbeddingPolicy
from maxent_grpo.policies.wrappers import base_model, unwrapped
from maxent_grpo.ranks import Ranks
from maxent_grpo.training.path import FastPath, Vocabulary
from maxent_grpo.trl_adapter.live import TrlTrainer

# A subclass that overrides one of these samples or scores in its own way.
_POLICY_SEAMS = ("_generate_single_turn", "_get_per_token_logps_and_entropies")
# A subclass that overrides one of these may read any row, and expects TRL's micro-batches.
_LOSS_SEAMS = ("training_step", "_prepare_inputs", "compute_loss", "_compute_loss")

_GENERATE = GenerationMixin.generate
_STOCK = {name: vars(trl.GRPOTrainer).get(name) for name in (*_POLICY_SEAMS, *_LOSS_SEAMS)}


@dataclass
class PathChooser:
    trainer: TrlTrainer
    options: GRPOConfig
    ranks: Ranks
    vocabulary: Vocabulary
    path: FastPath
    _chosen_for: object = None

    def choose_if_changed(self) -> None:
        """Under a sharding engine every rank must call this, with the model wrapped."""
        if (customs := _customisations(self.trainer)) != self._chosen_for:
            path = self.path
            path.owns_loss, path.policy = not _overridden(self.trainer, _LOSS_SEAMS), self._policy()
            path.shares_work = path.policy is not None and path.owns_loss and self.options.fast_path != "never"
            self._chosen_for = customs

    def _policy(self) -> Policy | None:
        """None stands for TRL's path."""
        trainer, options = self.trainer, self.options
        sharded = trainer.is_fsdp_enabled or trainer._dist.is_zero3
        common: dict[str, Any] = {
            "temperature": trainer.temperature,
            "vocab_size": self.vocabulary.masked_size,
            "lockstep": (lambda count: max(self.ranks.gather([count]))) if sharded else None,
            "float32_head": trainer.args.cast_lm_head_to_fp32,
        }
        if options.policy_type == "masked_diffusion":
            length, size = trainer.max_completion_length or 0, options.diffusion_batch_size
            return DiffusionPolicy(**common, mask_id=self._mask_id(), length=length, batch_size=size)
        if options.policy_type == "embeddings":
            policy = EmbeddingPolicy(**common)
            return replace(policy, packs=self._is_fast(lambda: policy.why_not_packable(trainer.model)))
        causal = CausalPolicy(**common)
        return causal if self._is_fast(lambda: _blocker(trainer) or _why_not_packable(causal, trainer)) else None

    def _is_fast(self, why_not: Callable[[], str | None]) -> bool:
        if self.options.method.is_native or self.options.fast_path == "never":
            return False
        with self.trainer.accelerator.autocast():
            reason = next(filter(None, self.ranks.gather([why_not()])), None)
        if reason and self.options.fast_path == "always":
            raise UserError(f"fast_path: always cannot be exact for this model, because {reason}. Use fast_path: auto.")
        if reason:
            message = f"The fast path is off for this model, because {reason}. TRL's own path is used (fast_path)."
            self.ranks.warn(message, once="fast path")
        return reason is None

    def _mask_id(self) -> int:
        given = self.options.mask_token_id
        mask_id = self.trainer._tokenizer.mask_token_id if given is None else given
        if mask_id is None or mask_id >= self.vocabulary.output_size:
            raise UserError(
                f"policy_type: masked_diffusion needs the model's mask token. Set mask_token_id (now {mask_id})."
            )
        return mask_id


def _overridden(trainer: TrlTrainer, names: tuple[str, ...]) -> list[str]:
    """Those of the methods that a user's class or the instance itself defines, or that are patched in TRL."""
    classes = [cls for cls in type(trainer).__mro__ if cls not in trl.GRPOTrainer.__mro__]
    owners = [trainer, *(cls for cls in classes if not cls.__module__.startswith("maxent_grpo.trl_adapter."))]
    patched = [name for name in names if vars(trl.GRPOTrainer).get(name) is not _STOCK[name]]
    return [name for name in names if name in patched or any(name in vars(owner) for owner in owners)]


def _customisations(trainer: TrlTrainer) -> object:
    """What users may change on a built trainer that bears on the choice of policy."""
    model = base_model(trainer.model)
    hooks = [len(module._forward_hooks) for module in (model, model.get_output_embeddings()) if module is not None]
    return _overridden(trainer, tuple(_STOCK)), _has_own_generate(trainer), hooks, id(trainer.ref_model)


def _has_own_generate(trainer: TrlTrainer) -> bool:
    model = base_model(trainer.model)
    # Under FSDP, transformers itself wraps it on the instance.
    replaced = not trainer.is_fsdp_enabled and any(
        "generate" in vars(each) for each in (model, unwrapped(trainer.model))
    )
    return replaced or inspect.getattr_static(type(model), "generate", None) is not _GENERATE


def _why_not_packable(policy: Policy, trainer: TrlTrainer) -> str | None:
    reason = why_not_packable(policy, trainer.model)
    if reason is None and trainer.ref_model is not None and (reason := why_not_packable(policy, trainer.ref_model)):
        return f"of its reference: {reason}"
    return reason


def _blocker(trainer: TrlTrainer) -> str | None:
    args, model = trainer.args, trainer.model
    if seams := _overridden(trainer, _POLICY_SEAMS):
        return f"a subclass overrides {' and '.join(seams)}"
    if site := next(dropout_rates(model), None):
        remedy = "disable_dropout: true" if site[1] == "p" else f"{site[1]} to 0"
        return f"it has dropout, which differs from row to row (set {remedy})"
    reasons: dict[str, object] = {
        "it takes images": trainer._is_vlm,
        "its router's auxiliary loss counts every copy of a prompt": trainer.aux_loss_enabled,
        "neftune_noise_alpha differs from row to row": args.neftune_noise_alpha,
        "it is compiled (torch_compile)": args.torch_compile,
        "it is spread over devices by device_map": trainer.is_model_parallel,
        "cache_implementation asks for another cache": args.cache_implementation and not trainer.use_vllm,
    }
    if trainer.use_vllm:
        reasons["vLLM's candidate sets change its log-probabilities"] = trainer.vllm_generation.return_sampling_mask
    else:
        config, _ = base_model(trainer.model)._prepare_generation_config(trainer.generation_config)
        plain = config.get_generation_mode() in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH)
        reasons["its generate method has been replaced"] = _has_own_generate(trainer)
        reasons["its generation options ask for more than sampling"] = not plain or config.cache_implementation
    return next((reason for reason, applies in reasons.items() if applies), None)
