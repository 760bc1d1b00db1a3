"""The processes of a run. Every collective goes through this object, and every rank must make the same calls."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather, reduce
from torch import Tensor

from maxent_grpo.errors import RunError, UserError

logger = logging.getLogger(__name__)
Item = TypeVar("Item")


class Ranks:
    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.index, self.count = (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
        self.is_main = self.index == 0
        self._warned: set[str] = set()

    def gather(self, items: Iterable[Item]) -> list[Item]:
        """The items of all ranks, in the order of the ranks."""
        by_rank = [list(items)] * self.count
        if self.count > 1:
            dist.all_gather_object(by_rank, by_rank[0])
        return [item for part in by_rank for item in part]

    def any(self, flag: object) -> bool:
        return any(self.gather([bool(flag)]))

    def largest(self, number: int) -> int:
        """One all-reduce and no pickling, so it may stand in a loop."""
        if self.count == 1:
            return number
        tensor = torch.tensor(number, device=PartialState().device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def concatenate(self, tensor: Tensor) -> Tensor:
        return gather(tensor)

    def sum(self, tensor: Tensor) -> Tensor:
        return reduce(tensor, "sum")

    @contextmanager
    def together(self) -> Iterator[None]:
        """Every rank leaves the block at the same time, and if one of them met an error of ours, all raise."""
        error = None
        try:
            yield
        except (UserError, RunError) as caught:
            error = caught
        for rank, fault in enumerate(self.gather([error and (isinstance(error, UserError), str(error))])):
            if fault:
                raise error or (UserError if fault[0] else RunError)(f"On rank {rank}: {fault[1]}")

    def warn(self, message: str, *, once: str | None = None) -> None:
        """Only the main rank speaks. Of the warnings with the same `once`, only the first is given."""
        if self.is_main and once not in self._warned:
            logger.warning(message)
        self._warned |= {once} if once else set()
