"""Masked diffusion language models, unmasked from left to right so that their log-probabilities are exact.

ℓ_t is read from one pass over the prompt, the tokens before t, and masks from t on. A *state* is that input and t.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from maxent_grpo.policies.base import Policy, Prompt, Request, Sample, Scores, Tokens, inside_forward, spread
from maxent_grpo.policies.causal import device_of
from maxent_grpo.policies.logits import draw, log_distribution, random_points, token_scores
from maxent_grpo.policies.wrappers import unwrapped

# Far enough below any logit for probability 0, yet finite, so that the entropy and its gradient are too.
_FORBIDDEN = -1e9


class _State(NamedTuple):
    prompt: Tokens
    written: Tokens


@dataclass(frozen=True)
class DiffusionPolicy(Policy):
    """`length` masks follow the prompt, and `batch_size` states share a forward pass."""

    mask_id: int
    length: int
    batch_size: int

    def sample(self, model: nn.Module, request: Request) -> list[Sample]:
        samples = [Sample() for _ in request.prompts]
        rows, warpers = list(range(len(samples))), _warpers(request.config, self.temperature)
        while self.most(len(rows)):
            members: dict[_State, list[int]] = {}
            for row in rows:
                members.setdefault(_State(request.prompts[row].ids, tuple(samples[row].ids)), []).append(row)
            for states in self._batches(list(members)):
                log_probs = self._log_probs(request.safe_logits(self._logits(model, model, states)))
                pairs = [(row, source) for source, state in enumerate(states) for row in members[state]]
                if pairs:
                    drawing = [row for row, _ in pairs]
                    sources = torch.tensor([source for _, source in pairs], device=log_probs.device)
                    points = random_points([request.streams[row] for row in drawing], 1, log_probs.device)[0]
                    tokens = draw(
                        warpers(torch.LongTensor(), log_probs), sources, points if request.config.do_sample else None
                    )
                    scores = token_scores(log_probs, tokens, sources).tolist()
                    for row, token, (logp, entropy) in zip(drawing, tokens.tolist(), scores, strict=True):
                        samples[row].append(token, logp, entropy)
            rows = [row for row in rows if not self._has_ended(samples[row].ids, request)]
        return samples

    def _has_ended(self, ids: list[int], request: Request) -> bool:
        boxed = request.box_stop is not None and request.box_stop.ends(ids)
        return boxed or len(ids) == self.length or ids[-1] in request.config.eos_token_id

    def score(self, model: nn.Module, prompts: Sequence[Prompt], completions: Sequence[Tokens], width: int) -> Scores:
        rows = [
            [(_State(prompt.ids, completion[:t]), token) for t, token in enumerate(completion)]
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        targets: dict[_State, dict[int, None]] = {}
        for state, token in (pair for row in rows for pair in row):
            targets.setdefault(state, {})[token] = None
        places = {pair: place for place, pair in enumerate((s, token) for s in targets for token in targets[s])}
        batches, inner = self._batches(list(targets)), unwrapped(model)

        def score_batch(forward: Callable[..., Any], states: list[_State]) -> Tensor:
            log_probs = self._log_probs(self._logits(inner, forward, states))
            pairs = [(token, source) for source, state in enumerate(states) for token in targets[state]]
            tokens, sources = torch.tensor(pairs, dtype=torch.long, device=log_probs.device).view(-1, 2).T
            return token_scores(log_probs, tokens, sources)

        def work(forward: Callable[..., Any]) -> Tensor:
            if len(batches) == 1 or not torch.is_grad_enabled():
                return torch.cat([score_batch(forward, states) for states in batches])
            # Each batch keeps only its inputs and runs again in the backward pass, so activations never add up.
            return torch.cat([checkpoint(score_batch, forward, states, use_reentrant=False) for states in batches])

        return spread(inside_forward(model, work), [[places[pair] for pair in row] for row in rows], width)

    def _batches(self, states: list[_State]) -> list[list[_State]]:
        """Empty batches at the end keep this rank in step with the others."""
        count = self.most(-(-len(states) // self.batch_size))
        return [states[number * self.batch_size : (number + 1) * self.batch_size] for number in range(count)]

    def _logits(self, model: Any, forward: Callable[..., Any], states: list[_State]) -> Tensor:
        """(states, V) logits at each state's first mask. Padding is on the right, so it moves no position."""
        device, states = device_of(model), states or [_State((), ())]
        rows = [torch.tensor(s.prompt + s.written + (self.mask_id,) * (self.length - len(s.written))) for s in states]
        mask = pad_sequence([torch.ones_like(row) for row in rows], True).to(device)
        at = torch.arange(len(rows)), torch.tensor([len(state.prompt) + len(state.written) for state in states])
        head = model.get_output_embeddings()
        narrow = isinstance(head, nn.Linear)
        with head.register_forward_pre_hook(lambda _, args: args[0][at][:, None]) if narrow else nullcontext():
            logits = forward(input_ids=pad_sequence(rows, True, self.mask_id).to(device), attention_mask=mask).logits
        return logits[:, 0] if logits.size(1) == 1 else logits[at]

    def _log_probs(self, logits: Tensor) -> Tensor:
        allowed = logits.float().index_fill(1, torch.tensor([self.mask_id], device=logits.device), _FORBIDDEN)
        return log_distribution(allowed, self.temperature, self.vocab_size)


def _warpers(config: GenerationConfig, temperature: float) -> LogitsProcessorList:
    """They are given log-probabilities that are at `temperature` already."""
    warpers = LogitsProcessorList()
    if config.temperature != temperature:
        warpers.append(TemperatureLogitsWarper(config.temperature / temperature))
    if config.top_k:
        warpers.append(TopKLogitsWarper(config.top_k))
    if config.top_p is not None and config.top_p < 1:
        warpers.append(TopPLogitsWarper(config.top_p))
    if config.min_p:
        warpers.append(MinPLogitsWarper(config.min_p))
    return warpers
