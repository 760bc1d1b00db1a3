"""The registry of advantage estimators. Each is a pure function of whole groups, in a file of its own."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Tensor])


@dataclass(frozen=True)
class Estimator:
    """A function of the (groups, G) rewards, and of whichever other tensors of the groups its signature names.

    Attributes:
        options: for each further parameter, the option of `GRPOConfig` that gives its value.
        takes_bonus: whether it makes sense on rewards to which an entropy bonus has been added.
    """

    function: Callable[..., Tensor]
    options: Mapping[str, str] = field(default_factory=dict)
    takes_bonus: bool = False

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters


ESTIMATORS: dict[str, Estimator] = {}


def estimator(name: str, *, takes_bonus: bool = False, **options: str) -> Callable[[Function], Function]:
    """Offer the decorated function as `advantage_estimator: name`."""

    def register(function: Function) -> Function:
        ESTIMATORS[name] = Estimator(function, options, takes_bonus)
        return function

    return register
