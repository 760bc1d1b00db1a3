"""Keep several processes in step while they prepare a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from maxent_grpo.errors import UserError


@contextmanager
def together() -> Iterator[None]:
    """Every rank leaves the block at the same time, and if one of them met a user's error, all raise it."""
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    message = None
    try:
        yield
    except UserError as error:
        message = str(error)
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, message)
    if first := next(filter(None, messages), None):
        raise UserError(first)
