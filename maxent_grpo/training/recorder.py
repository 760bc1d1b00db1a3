"""Make the one record of a generation batch. It changes nothing in training."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from maxent_grpo.config import GRPOConfig
from maxent_grpo.metrics.diversity import diversity_metrics
from maxent_grpo.ranks import Ranks
from maxent_grpo.rewards.answers import completion_text, final_answer, marked_answer
from maxent_grpo.rewards.equivalence import cluster_answers
from maxent_grpo.rewards.marks import judges_correctness
from maxent_grpo.training.batches import loss_mask, unpadded
from maxent_grpo.training.ports import DataRow, Live, Rewarded
from maxent_grpo.training.rollout import Rollout, Row


@dataclass
class Recorder:
    """Attributes:
    redact: takes secrets out of texts, as TRL does before it logs them.
    latest: the last rollout of training (under True) and of evaluation.
    """

    options: GRPOConfig
    live: Live
    ranks: Ranks
    redact: Callable[[Any], Any]
    latest: dict[bool, Rollout] = field(default_factory=dict)

    @property
    def rollout(self) -> Rollout:
        return self.latest[self.live.training]

    def record(self, inputs: list[DataRow], rewarded: Rewarded) -> Rollout:
        size, batch = self.live.group_size, rewarded.batch
        shown = self.redact(
            [[_shown(p), _shown(c)] for p, c in zip(rewarded.prompts, rewarded.completions, strict=True)]
        )
        tokens = unpadded(batch["completion_ids"], loss_mask(batch))
        rows = self.ranks.gather(Row(text[0], text[1], list(ids)) for text, ids in zip(shown, tokens, strict=True))

        per_function = rewarded.rewards.cpu()
        totals = (per_function * self.live.reward_weights.cpu()).nansum(dim=1)
        totals = totals.where(~per_function.isnan().all(dim=1), torch.nan)
        judges = [place for place, reward in enumerate(self.live.rewards) if judges_correctness(reward.function)]
        successes = (per_function[:, judges] >= 1).any(1) if judges else totals >= self.options.success_threshold
        for row, rewards, total, success in zip(rows, per_function.tolist(), totals, successes, strict=True):
            row.rewards, row.reward, row.success = rewards, total.item(), bool(success)
        if self._counts_distinct or self.options.seed_grpo_enabled or self.options.estimator is None:
            texts = [completion_text(completion) for completion in rewarded.completions]
            for row, answer in zip(rows, self._cluster(texts, inputs, size), strict=True):
                row.answer = answer
        advantages = self.ranks.concatenate(batch["advantages"]).cpu().double()
        rollout = Rollout(rows, size, self.live.step, advantages.view(len(rows) // size, size, -1).mean(dim=2))
        self.latest[self.live.training] = rollout
        live = rollout.groups.live.tolist()
        groups = [zip(rollout.group(number), live[number], strict=True) for number in range(len(rollout))]
        self.live.log(diversity_metrics([[row.tokens for row, is_live in rows if is_live] for rows in groups]))
        return rollout

    @property
    def _counts_distinct(self) -> bool:
        estimator = self.options.method.uses_advantages and self.options.estimator
        return not self.live.training or bool(estimator and estimator.takes("modes"))

    def _cluster(self, texts: list[str], inputs: list[DataRow], size: int) -> list[int]:
        """For every row of every rank, the first row of its group with the same answer."""
        functions = [reward.function for reward in self.live.rewards]
        # Reward functions are the user's objects, so these attributes are optional.
        task_key = next(filter(None, (getattr(function, "answer_key", None) for function in functions)), None)
        if task_key:
            answers = [task_key(text, row) for text, row in zip(texts, inputs, strict=True)]
        elif self._counts_distinct:  # A success must not count as a new answer merely by leaving it unmarked.
            graded = any(map(judges_correctness, functions))
            answers = [(final_answer(text) if graded else marked_answer(text)) or text.strip() for text in texts]
        else:
            answers = [marked_answer(text) for text in texts]
        answers = self.ranks.gather(answers)
        # Comparing answers can time out, so one rank decides each group and all share its verdict.
        cluster: Callable[[list[Any]], list[int]] = _cluster_equal if task_key else cluster_answers
        starts = range(0, len(answers), size)[self.ranks.index :: self.ranks.count]
        verdicts = sorted(self.ranks.gather((start, cluster(answers[start : start + size])) for start in starts))
        return [answer for _, group in verdicts for answer in group]


def _cluster_equal(answers: list[str | None]) -> list[int]:
    return [place if answer is None else answers.index(answer) for place, answer in enumerate(answers)]


def _shown(text: Any) -> str:
    """A prompt or completion as text for people. A lone message needs no role."""
    if isinstance(text, str):
        return text
    contents = [message.get("content") or "" for message in text]
    contents = [c if isinstance(c, str) else "".join(part.get("text") or "" for part in c) for c in contents]
    if len(text) == 1:
        return contents[0]
    return "\n".join(f"{message['role']}: {content}" for message, content in zip(text, contents, strict=True))
