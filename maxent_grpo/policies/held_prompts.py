"""Attention in decoding with one copy of each prompt's keys and values, however many branches go on from it.

On a CPU, copying them for each branch and reading every copy can cost more than the model's own arithmetic. So the
prefill leaves them here, the model's cache holds only what a branch has written, and each query attends to both.
"""

import functools
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from maxent_grpo.policies.interfaces import Function, wrapped_attention

_NOT_PLAIN = ("softcap", "s_aux", "position_bias", "dropout")


class HeldPrompts:
    """`mask` is that of the prompts, or None if they have no padding."""

    def __init__(self, prompts: int, mask: Tensor | None) -> None:
        self._states: dict[nn.Module, tuple[Tensor, ...]] = {}
        self._is_plain, self._prompts, self._owners = True, prompts, list(range(prompts))
        self._padding = None if mask is None else (mask == 0)[:, None, None]
        self.branch(None)

    def recording(self) -> AbstractContextManager[None]:
        """For the last forward call of the prefill."""
        return wrapped_attention(lambda kernel: functools.partial(self._record, kernel))

    def holds_all(self, layers: int) -> bool:
        """Whether each layer attended once, and plainly. Only then can `attending` stand in for the cache."""
        return self._is_plain and len(self._states) == layers

    def branch(self, parents: Tensor | None) -> None:
        """Make branch i from `parents[i]`. A prompt's branches take its seats, and all prompts have equally many."""
        self._owners = self._owners if parents is None else [self._owners[parent] for parent in parents.tolist()]
        taken, seats = Counter[int](), []
        for owner in self._owners:
            seats.append(taken[owner])
            taken[owner] += 1
        self._seats, self._most = (torch.tensor(self._owners), torch.tensor(seats)), max(taken.values())

    def attending(self) -> AbstractContextManager[None]:
        return wrapped_attention(lambda kernel: self._attend)

    def _record(
        self, kernel: Function, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        extras = (kwargs.get(name) for name in _NOT_PLAIN)
        self._is_plain &= module not in self._states and not any(torch.is_tensor(extra) or extra for extra in extras)
        self._states[module] = key, value
        return kernel(module, query, key, value, *args, **kwargs)

    @torch.autocast("cpu", enabled=False)
    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        """Queries are (branches, heads, 1, D). The heads that share keys are the rows of one product."""
        prompt_key, prompt_value = self._states[module] = tuple(map(Tensor.float, self._states[module]))
        scale = kwargs.get("scaling") or query.size(-1) ** -0.5
        queries = (query.float() * scale).reshape(len(query), key.size(1), -1, query.size(-1))
        on_prompt = self._seated(queries) @ prompt_key.mT
        if self._padding is not None:
            on_prompt.masked_fill_(self._padding, -torch.inf)
        weights = torch.cat([self._unseated(on_prompt), queries @ key.float().mT], dim=-1).softmax(dim=-1)
        of_prompt, own = weights.split([prompt_key.size(2), key.size(2)], dim=-1)
        output = self._unseated(self._seated(of_prompt) @ prompt_value) + own @ value.float()
        return output.reshape(len(query), 1, query.size(1), -1).to(value.dtype), None

    def _seated(self, values: Tensor) -> Tensor:
        """(branches, key heads, R, N) → (prompts, key heads, seats × R, N)."""
        seated = values.new_zeros(self._prompts, values.size(1), self._most, *values.shape[2:])
        seated.transpose(1, 2)[self._seats] = values
        return seated.flatten(2, 3)

    def _unseated(self, values: Tensor) -> Tensor:
        return values.unflatten(2, (self._most, -1)).transpose(1, 2)[self._seats]
