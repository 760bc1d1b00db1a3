"""Listwise MaxEnt: a cross-entropy between each group's weights and the policy's distribution over that group."""

from dataclasses import dataclass

import torch
from torch import Tensor

from maxent_grpo.core import listwise
from maxent_grpo.core.groups import Groups, is_tied
from maxent_grpo.objectives.base import Evidence, GroupLoss, Objective, Rules


@dataclass(frozen=True)
class ListwiseMaxEnt(Objective):
    title = "Listwise MaxEnt"
    uses_advantages = False
    has_tau = True

    maxent_tau: float
    maxent_q_temperature: float
    maxent_q_epsilon: float
    maxent_length_normalize_policy: bool
    maxent_length_normalize_ref: bool
    maxent_listwise_skip_zero_variance_groups: bool
    maxent_use_clip_objective: bool
    maxent_clip_objective_coef: float
    maxent_clip_adv_baseline: float | None
    maxent_clip_range: float | None
    epsilon: float
    epsilon_high: float | None
    log_delta_clip: float
    num_generations: int
    rows_per_step: int
    steps_per_generation: int
    gradient_accumulation_steps: int

    def rules(self) -> Rules:
        group, generation, step = self.num_generations, self.steps_per_generation, self.gradient_accumulation_steps
        yield self.maxent_tau <= 0, "maxent_tau: 0 is out of range. It must be > 0 under objective: maxent_listwise."
        yield (
            self.maxent_q_epsilon > 1 / group,
            f"maxent_q_epsilon: {self.maxent_q_epsilon} is out of range. It must be "
            f"<= 1 / num_generations (1/{group}).",
        )
        yield (
            step % generation and (generation % step or self.rows_per_step % group),
            f"Listwise needs whole groups in every step. Make the step's {self.rows_per_step} rows a multiple of "
            f"num_generations ({group}), and one of steps_per_generation ({generation}) and "
            f"gradient_accumulation_steps ({step}) a multiple of the other.",
        )

    def active_groups(self, groups: Groups) -> Tensor:
        skipped = is_tied(groups.rewards, groups.live)[:, 0] & self.maxent_listwise_skip_zero_variance_groups
        return super().active_groups(groups) & ~skipped

    @torch.enable_grad()
    def group_loss(self, evidence: Evidence) -> GroupLoss:
        groups, live, beta = evidence.groups, evidence.groups.live, evidence.beta
        log_q = listwise.listwise_log_targets(
            groups.rewards, live, temperature=self.maxent_q_temperature, epsilon=self.maxent_q_epsilon
        )
        rho = groups.per_token(evidence.ref_logps) if self.maxent_length_normalize_ref else evidence.ref_logps
        w = listwise.listwise_weights(log_q, rho if beta else torch.zeros_like(rho), live, beta=beta, tau=evidence.tau)

        logps = evidence.logps.clone().requires_grad_()
        scores, old_scores = (
            groups.per_token(sums) if self.maxent_length_normalize_policy else sums
            for sums in (logps, evidence.old_logps)
        )
        factor = evidence.scale[:, 0] * self.active_groups(groups)
        losses = {"loss/policy": listwise.listwise_loss(scores, w, live) * factor}
        if self.maxent_use_clip_objective:
            losses["loss/clip"] = self._clip_loss(scores, old_scores, w, live) * factor
        (gradient,) = torch.autograd.grad([loss.sum() for loss in losses.values()], logps)
        return GroupLoss(log_q.exp().where(live, 0), w, gradient, {key: loss.detach() for key, loss in losses.items()})

    def _clip_loss(self, scores: Tensor, old_scores: Tensor, w: Tensor, live: Tensor) -> Tensor:
        high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        width, baseline = self.maxent_clip_range, self.maxent_clip_adv_baseline
        clip_range = (self.epsilon, high) if width is None else (width, width)
        return self.maxent_clip_objective_coef * listwise.clip_loss(
            scores, old_scores, w, live, baseline=baseline, clip_range=clip_range, limit=self.log_delta_clip
        )
