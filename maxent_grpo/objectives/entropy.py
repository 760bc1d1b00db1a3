"""Entropy MaxEnt: L = L_stable − α·H̄ / log V. From d'Aliberti's MaxEnt-GRPO project."""

from dataclasses import dataclass

from torch import Tensor

from maxent_grpo.core.controllers import alpha_multiplier
from maxent_grpo.objectives.base import Objective, Rules


@dataclass(frozen=True)
class EntropyMaxEnt(Objective):
    title = "Entropy MaxEnt"
    has_entropy_term = True

    maxent_alpha: float
    maxent_alpha_raise_on_low_kl: bool
    maxent_alpha_lower_on_high_kl: bool
    maxent_alpha_disable_outside_trust_zone: bool
    maxent_alpha_kl_threshold: float
    maxent_alpha_kl_gain: float
    maxent_alpha_kl_min_multiplier: float
    maxent_alpha_kl_max_multiplier: float
    loss_type: str
    entropy_coef: float
    use_adaptive_entropy: bool

    def rules(self) -> Rules:
        yield (
            self.entropy_coef != 0 or self.use_adaptive_entropy,
            "entropy_coef and use_adaptive_entropy would add a second entropy term to objective: maxent_entropy. "
            "Use maxent_alpha alone.",
        )
        yield (
            self.maxent_alpha_kl_min_multiplier > self.maxent_alpha_kl_max_multiplier,
            "maxent_alpha_kl_min_multiplier must not exceed maxent_alpha_kl_max_multiplier.",
        )

    @property
    def steers_alpha(self) -> bool:
        lowers = self.maxent_alpha_lower_on_high_kl or self.maxent_alpha_disable_outside_trust_zone
        return lowers or self.maxent_alpha_raise_on_low_kl

    def alpha(self, kl: float | None) -> tuple[float, float]:
        multiplier = alpha_multiplier(
            kl if self.steers_alpha else None,
            threshold=self.maxent_alpha_kl_threshold,
            gain=self.maxent_alpha_kl_gain,
            raise_when_low=self.maxent_alpha_raise_on_low_kl,
            lower_when_high=self.maxent_alpha_lower_on_high_kl,
            disable_when_high=self.maxent_alpha_disable_outside_trust_zone,
            bounds=(self.maxent_alpha_kl_min_multiplier, self.maxent_alpha_kl_max_multiplier),
        )
        return self.maxent_alpha * multiplier, multiplier

    def mean_entropy(self, row_sums: Tensor, row_lengths: Tensor, *, rows: int, tokens: int) -> Tensor:
        """A mean over tokens where the loss is one. Else a mean of the rows' means, so that length earns nothing."""
        if self.loss_type in ("bnpo", "dapo", "cispo", "vespo"):
            return row_sums.sum() / max(tokens, 1)
        return (row_sums / row_lengths.clamp(min=1)).sum() / max(rows, 1)
