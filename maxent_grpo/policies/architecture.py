"""What a model's config says about the work that its rows can share. No weights are needed for it."""

from dataclasses import dataclass
from typing import Any, Self

# Kinds of layer that see other tokens through plain causal attention alone, or not at all.
_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "mlp", "moe"}
_RECURRENT_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent"}


@dataclass(frozen=True)
class Architecture:
    """The trial at start-up checks the model against what is read here.

    Attributes:
        other_layers: the kinds of layer that rows cannot be packed for.
        window: how many tokens its sliding layers see, if it has any.
        logit_scale, logit_cap: its logits are cap · tanh(scale · y / cap), where y is what the output layer gives.
        rope_switch: once a batch is longer than this, all its positions are rotated by other frequencies.
        recomputes_at_switch: whether the cache is then built anew, as LongRoPE asks.
    """

    other_layers: frozenset[str]
    window: int | None
    logit_scale: float
    logit_cap: float | None
    rope_switch: int | None
    recomputes_at_switch: bool

    @classmethod
    def of(cls, config: Any) -> Self:
        text = config.get_text_config()

        def setting(name: str) -> Any:
            return getattr(text, name, None)

        implied = "chunked" if setting("attention_chunk_size") else "sliding" if setting("sliding_window") else "full"
        layers = set(setting("layer_types") or [f"{implied}_attention"])
        multiplier = setting("logit_scale") or setting("output_multiplier") or setting("lm_head_multiplier") or 1.0
        rope = setting("rope_parameters") or {}
        ropes = [value for value in rope.values() if isinstance(value, dict)] or [rope]  # One for each kind of layer.
        long = [part["original_max_position_embeddings"] for part in ropes if part.get("rope_type") == "longrope"]
        dynamic = [text.max_position_embeddings for part in ropes if part.get("rope_type") == "dynamic"]
        return cls(
            other_layers=frozenset(layers - _PACKABLE_LAYERS),
            window=setting("sliding_window") if "sliding_attention" in layers else None,
            logit_scale=multiplier / (setting("logits_scaling") or 1.0),
            logit_cap=setting("final_logit_softcapping"),
            rope_switch=min(long + dynamic, default=None),
            recomputes_at_switch=bool(long),
        )

    def why_not_packable(self) -> str | None:
        if self.other_layers & _RECURRENT_LAYERS:
            return "it has recurrent layers, whose state would run on from one row into the next"
        return f"it has {' and '.join(sorted(self.other_layers))} layers" if self.other_layers else None

    def switches_rope_within(self, length: int) -> bool:
        """Whether, in a batch of this length, a row's scores depend on how long its neighbours are."""
        return self.rope_switch is not None and length > self.rope_switch

    def allows_gaps_within(self, length: int) -> bool:
        """Whether padding may stand in the middle of a row. A window would count it, and a state would absorb it."""
        return not self.other_layers and length <= (self.window or length) and not self.switches_rope_within(length)
