"""Steer a model's attention for the length of a block, through transformers' registries. Its config is not touched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from maxent_grpo.swapping import swapped

Function = Callable[..., Any]


@contextmanager
def wrapped_masks(wrap: Callable[[str, Function], Function]) -> Iterator[None]:
    """Make masks with `wrap(name, function)` in place of each kernel's own function."""
    registry = ALL_MASK_ATTENTION_FUNCTIONS
    before = dict(registry)
    registry.update({name: wrap(name, function) for name, function in before.items()})
    try:
        yield
    finally:
        for name, function in before.items():
            del registry[name]  # This uncovers the function that was registered for all.
            if registry.get(name) is not function:
                registry[name] = function


@contextmanager
def wrapped_attention(wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Attend with `wrap(kernel)` in place of whichever kernel a layer asks for, its own eager one included."""
    look_up = ALL_ATTENTION_FUNCTIONS.get_interface
    with swapped(ALL_ATTENTION_FUNCTIONS, get_interface=lambda *args, **kwargs: wrap(look_up(*args, **kwargs))):
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """SDPA prefers cuDNN on recent GPUs, which plans anew for every shape, and ours seldom come twice."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
