"""Warnings about a run that is going wrong, each given once and with its likely remedy.

Every check reads the mean of several log lines, since one step of a few prompts is mostly noise.
"""

import math
from collections import deque
from collections.abc import Mapping
from statistics import fmean, median
from typing import Any

WINDOW = 5  # log lines that a check averages; the first so many are the run's starting point
TIED_WINDOW = 10  # longer, because a model that rarely succeeds ties most groups at first and still learns

COLLAPSE_SHARE = 0.2  # of the starting entropy ...
COLLAPSE_NATS = 0.12  # ... and below this many nats a token
COLLAPSED_NATS = 0.01  # collapsed wherever it started, as in a resumed run
EXPLOSION_FACTOR = 2.0  # times the starting entropy ...
EXPLOSION_NATS = 3.0  # ... and above this many nats a token
TIED_SHARE = 0.95
TRUNCATED_SHARE = 0.9
INTENDED_LENGTH = 32  # a limit of so few tokens is the length that the task asks for
CONSTANT_REWARD_SPREAD = 1e-6
RUNAWAY_KL = 5.0  # nats a token

_WATCHED = ("entropy", "kl", "reward", "reward_std", "frac_reward_zero_std")
_WATCHED_LENGTHS = ("completions/clipped_ratio", "completions/max_length")


class HealthMonitor:
    """Reads a run's training log line by line."""

    def __init__(self) -> None:
        self._history: dict[str, deque[float]] = {
            key: deque(maxlen=max(WINDOW, TIED_WINDOW)) for key in _WATCHED + _WATCHED_LENGTHS
        }
        self._first_entropies: list[float] = []
        self._checks = [
            self._entropy_collapse,
            self._entropy_explosion,
            self._constant_reward,
            self._tied_groups,
            self._truncation,
            self._runaway_kl,
        ]

    def observe(self, logs: Mapping[str, Any]) -> list[str]:
        """The warnings that this log line adds. Evaluation lines and missing or non-finite values add none."""
        for key, history in self._history.items():
            value = logs.get(key)
            if isinstance(value, int | float) and math.isfinite(value):
                history.append(value)
                if key == "entropy" and len(self._first_entropies) < WINDOW:
                    self._first_entropies.append(value)
        fired = {check: message for check in self._checks if (message := check())}
        self._checks = [check for check in self._checks if check not in fired]
        return list(fired.values())

    def _recent(self, key: str, lines: int = WINDOW) -> list[float]:
        """The last values of a metric, or none until there are enough to judge by."""
        values = list(self._history[key])[-lines:]
        return values if len(values) == lines else []

    def _entropy_collapse(self) -> str | None:
        if not (recent := self._recent("entropy")):
            return None
        start, now = fmean(self._first_entropies), fmean(recent)
        if now >= max(COLLAPSED_NATS, min(COLLAPSE_SHARE * start, COLLAPSE_NATS)):
            return None
        return (
            f"Entropy has collapsed: it is {now:.2g} nats a token and began at {start:.2g}, so the model gives nearly "
            "the same completion every time. Lower learning_rate, or keep it exploring with a larger beta, with "
            "objective: maxent_listwise or, if prompts have several right answers, with advantage_estimator: rarity."
        )

    def _entropy_explosion(self) -> str | None:
        if not (recent := self._recent("entropy")):
            return None
        start, now = fmean(self._first_entropies), fmean(recent)
        if now <= max(EXPLOSION_FACTOR * start, EXPLOSION_NATS):
            return None
        return (
            f"Entropy has exploded: it is {now:.2g} nats a token and began at {start:.2g}, so completions are turning "
            "into noise. Lower maxent_alpha (or whichever entropy bonus is on) or learning_rate, or raise beta."
        )

    def _reward_is_constant(self) -> bool:
        rewards, deviations = self._recent("reward"), self._recent("reward_std")
        return bool(rewards and deviations) and max(max(rewards) - min(rewards), *deviations) <= CONSTANT_REWARD_SPREAD

    def _constant_reward(self) -> str | None:
        if not self._reward_is_constant():
            return None
        return (
            f"The reward never varies: every recent completion scored {self._history['reward'][-1]:.3g}, so all "
            "groups are tied and there is nothing to learn from. Read a few completions (rich_log_completions: true) "
            "and check that the reward function accepts their format, and that the task is neither out of the "
            "model's reach nor already solved."
        )

    def _tied_groups(self) -> str | None:
        recent = self._recent("frac_reward_zero_std", TIED_WINDOW)
        # A constant reward ties every group too, and has a warning of its own.
        if not recent or min(fmean(recent), recent[-1]) < TIED_SHARE or self._reward_is_constant():
            return None
        return (
            f"Nearly all groups are tied: in {fmean(recent):.0%} of them every completion got the same reward, so "
            "they teach nothing. Raise num_generations or temperature, or train on prompts that the model solves "
            "only some of the time."
        )

    def _truncation(self) -> str | None:
        recent = self._recent("completions/clipped_ratio")
        longest = max(self._history["completions/max_length"], default=math.inf)
        if not recent or fmean(recent) < TRUNCATED_SHARE or longest <= INTENDED_LENGTH:
            return None
        return (
            f"Nearly all completions are truncated: {fmean(recent):.0%} reach the length limit before they end. "
            "Raise max_completion_length, or check that the chat template and the end-of-sequence token are the "
            "model's own."
        )

    def _runaway_kl(self) -> str | None:
        # The estimate of KL is heavy-tailed: one rare token can lift a mean, but not the median.
        if not (recent := self._recent("kl")) or median(recent) <= RUNAWAY_KL:
            return None
        return (
            f"KL is running away: the policy is {median(recent):.3g} nats a token from the reference. Raise beta, "
            "let grpo_beta_controller_enabled hold it at kl_target, or lower learning_rate."
        )
