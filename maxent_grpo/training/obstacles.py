"""What keeps rows from sharing work, as far as the options and the model's config tell. `check` reads it too."""

from typing import Any, NamedTuple, cast

import trl
from transformers import GenerationConfig
from transformers.generation import GenerationMode

from maxent_grpo.policies.architecture import Architecture

_PARTS = {
    "sampling": "sampling each prompt once",
    "packing": "scoring each prompt once",
    "skipping": "skipping rows without a gradient",
}


class Obstacles(NamedTuple):
    """For each part of the fast path, why it would not be exact, or None."""

    sampling: str | None = None
    packing: str | None = None
    skipping: str | None = None

    @classmethod
    def to_all(cls, reason: str | None) -> "Obstacles":
        return cls(reason, reason, reason)

    def besides(self, other: "Obstacles") -> "Obstacles":
        return Obstacles(*(first or second for first, second in zip(self, other, strict=True)))

    def describe(self, args: trl.GRPOConfig) -> str:
        """What is off and why, then what is on."""
        parts: dict[str | None, list[str]] = {None: []}
        for name, reason in self._asdict().items():
            if reason or name != "sampling" or not uses_engine(args):
                parts.setdefault(reason, []).append(_PARTS[name])
        on = [f"on for {_listed(parts[None])}"] if parts[None] else []
        off = [
            f"off for {'this model' if len(names) == len(_PARTS) else _listed(names)}, because {reason}"
            for reason, names in parts.items()
            if reason
        ]
        return "; ".join(off + on)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def foreseen(args: trl.GRPOConfig, model_config: Any) -> Obstacles:
    """The trial at start-up may find more."""
    if args.neftune_noise_alpha:
        return Obstacles.to_all("neftune_noise_alpha depends on the shape of the batch")
    if args.torch_compile:
        return Obstacles.to_all("it is compiled (torch_compile)")
    text = model_config.get_text_config()
    weight = args.router_aux_loss_coef
    weight = getattr(text, "router_aux_loss_coef", 0.0) if weight is None else weight
    router = None
    if weight and hasattr(text, "output_router_logits"):
        router = "its router's auxiliary loss counts every row of a micro-batch (router_aux_loss_coef: 0 removes it)"
    sampling = None
    if not uses_engine(args):
        config = GenerationConfig(do_sample=True)
        vars(config).update(cache_implementation=args.cache_implementation)
        vars(config).update(cast(dict[str, Any], args.generation_kwargs or {}))
        sampling = why_not_plain_sampling(config)
    return Obstacles(sampling, Architecture.of(model_config).why_not_packable() or router, router)


def uses_engine(args: trl.GRPOConfig) -> bool:
    """An inference engine samples in its own way, and shares prompts by itself."""
    return args.use_vllm or args.use_transformers_continuous_batching


def why_not_plain_sampling(config: GenerationConfig) -> str | None:
    if config.cache_implementation:
        return "cache_implementation asks for another cache"
    is_plain = config.get_generation_mode() in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH)
    return None if is_plain else "its generation options ask for more than sampling"
