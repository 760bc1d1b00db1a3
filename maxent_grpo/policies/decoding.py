"""A decoding loop that does each piece of work once.

Rows with the same prompt and the same tokens so far share one *branch*: one row of the cache and of each forward
pass. A branch splits when its rows draw different tokens, and goes when they have all finished. The loop runs as
`generate(custom_generate=...)`, so transformers still turns every sampling option into processors and criteria.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import (
    DynamicCache,
    MinPLogitsWarper,
    PreTrainedConfig,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.cache_utils import DynamicLayer

from maxent_grpo.policies.base import Policy, Request, Sample
from maxent_grpo.policies.logits import draw, log_distribution, token_scores

# These read nothing but a row's logits. Any other processor is shown the whole batch, as it expects.
_STATELESS = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)
_SPARE_POSITIONS = 32


class _RoomyLayer(DynamicLayer):
    """A cache layer with room to spare, so that appending a token does not copy all earlier ones."""

    keys: Tensor
    values: Tensor
    _stores: list[Tensor]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._move(key_states, value_states)
            return key_states, value_states
        start, end = self.keys.size(2), self.keys.size(2) + key_states.size(2)
        if end > self._stores[0].size(2):
            self._move(self.keys, self.values, extra=end - start)
        self.keys, self.values = (store[:, :, :end] for store in self._stores)
        self.keys[:, :, start:], self.values[:, :, start:] = key_states, value_states
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._stores = [store.index_select(0, beam_idx.to(store.device)) for store in self._stores]
        self.keys, self.values = (store[:, :, : self.keys.size(2)] for store in self._stores)

    def _move(self, keys: Tensor, values: Tensor, extra: int = 0) -> None:
        self._stores = [nn.functional.pad(states, (0, 0, 0, extra + _SPARE_POSITIONS)) for states in (keys, values)]
        self.keys, self.values = (store[:, :, : keys.size(2)] for store in self._stores)


class _Branches:
    """The cache, attention mask and next position of every branch."""

    def __init__(self, model: nn.Module, forward_kwargs: dict[str, Any]) -> None:
        self.model, self.forward_kwargs = model, forward_kwargs
        self.cache = DynamicCache(config=cast(PreTrainedConfig, model.config))
        self.cache.layers = [_RoomyLayer() if type(layer) is DynamicLayer else layer for layer in self.cache.layers]
        self.mask: Tensor | None = None

    def feed(self, inputs: Tensor, mask: Tensor | None = None, parents: Tensor | None = None) -> Tensor:
        """Make branch i from `parents[i]` and the ids or embeddings `inputs[i]`; return its next logits."""
        mask = inputs.new_ones(inputs.shape[:2], dtype=torch.long) if mask is None else mask
        if self.mask is not None and parents is not None:
            if parents.tolist() != list(range(len(self.mask))):
                self.cache.reorder_cache(cast(torch.LongTensor, parents))
            mask = torch.cat([self.mask[parents], mask], dim=1)
        self.mask = mask
        output = self.model(
            **{"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs},
            attention_mask=mask,
            position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0)[:, -inputs.size(1) :],
            cache=self.cache,
            use_cache=True,
            **self.forward_kwargs,
        )
        return output.logits[:, -1].float()


def sample_shared(
    policy: Policy, model: Any, request: Request, inputs: Tensor, mask: Tensor, owners: Sequence[int], shared: int = 0
) -> list[Sample]:
    """Sample one completion for each row.

    Args:
        inputs, mask: the distinct prompts as ids or embeddings, padded on the left.
        owners: for each row, its prompt in `inputs`.
        shared: how many tokens all prompts start with. They are fed once.
    """
    samples = [Sample() for _ in owners]
    first_branch = torch.tensor(owners, device=inputs.device)

    def decode(model: Any, sequences: Tensor, logits_processor: Any, stopping_criteria: Any, **kwargs: Any) -> Tensor:
        branches = _Branches(model, {"logits_to_keep": 1} if "logits_to_keep" in kwargs else {})
        logits = _prefill(branches, inputs, mask, shared)
        rows, branch = torch.arange(len(owners), device=inputs.device), first_branch
        while True:
            if len(rows):
                logits = request.safe_logits(logits)
                log_probs = log_distribution(logits, policy.temperature, policy.vocab_size)
                logits[:, log_probs.size(1) :] = -torch.inf
                streams = [request.streams[row] for row in rows.tolist()]
                processed, sources = _process(logits_processor, sequences, logits, rows, branch)
                tokens = draw(processed, sources, streams if kwargs["generation_config"].do_sample else None)
                record(samples, rows.tolist(), tokens, token_scores(log_probs, tokens, branch))
                column = sequences.new_full((len(owners),), request.config.pad_token_id).index_copy(0, rows, tokens)
                sequences = torch.cat([sequences, column[:, None]], dim=1)
                going = ~stopping_criteria(sequences, None)[rows]
                rows, branch, tokens = rows[going], branch[going], tokens[going]
            if not policy.most(len(rows)):
                return sequences
            if len(rows):
                pairs, branch = (branch * logits.size(1) + tokens).unique(return_inverse=True)
                logits = branches.feed((pairs % logits.size(1))[:, None], parents=pairs // logits.size(1))
            else:  # Other ranks still need this one's shards.
                model(input_ids=sequences[:1, -1:], use_cache=False)

    model.generate(
        **{"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs[first_branch]},
        attention_mask=mask[first_branch],
        generation_config=request.config,
        stopping_criteria=StoppingCriteriaList([request.box_stop.criteria()] if request.box_stop else []),
        custom_generate=decode,
    )
    return samples


def record(samples: list[Sample], rows: list[int], tokens: Tensor, scores: Tensor) -> None:
    """Append one token, with its (log-probability, entropy), to each of `rows`."""
    for row, token, (logp, entropy) in zip(rows, tokens.tolist(), scores.tolist(), strict=True):
        samples[row].ids.append(token)
        samples[row].logps.append(logp)
        samples[row].entropies.append(entropy)


def _prefill(branches: _Branches, inputs: Tensor, mask: Tensor, shared: int) -> Tensor:
    if not shared:
        return branches.feed(inputs, mask)
    branches.feed(inputs[0, mask[0].bool()][None, :shared])
    rest = mask * (mask.cumsum(dim=1) > shared)
    return branches.feed(inputs[:, shared:], rest[:, shared:], parents=mask.new_zeros(len(inputs)))


def _process(processors: Any, sequences: Tensor, logits: Tensor, rows: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
    """The processed logits, and for each unfinished row its place in them."""
    if all(type(processor) in _STATELESS for processor in processors):
        return processors(None, logits), branch
    whole = logits.new_zeros(len(sequences), logits.size(1)).index_copy(0, rows, logits[branch])
    return processors(sequences, whole), rows
