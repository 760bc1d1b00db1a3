"""`task:functions`: "Write f(xs) that returns 3 more than the largest item of xs." Unit tests judge the function.

A problem applies a step to a quantity. The splits part these pairs, so evaluation asks for pairs that training never did.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from maxent_grpo.tasks.puzzles import Row, Split, draw_rows, level_of

REWARD: str | None = "unit_tests"

_TESTS = 6
# What each quantity is called, and then its parameters and its value.
_QUANTITIES: dict[str, tuple[str, Callable[..., int]]] = {
    "the sum of xs": ("xs", sum),
    "the length of xs": ("xs", len),
    "the largest item of xs": ("xs", max),
    "the smallest item of xs": ("xs", min),
    "the first item of xs": ("xs", lambda xs: xs[0]),
    "the second item of xs": ("xs", lambda xs: xs[1]),
    "the last item of xs": ("xs", lambda xs: xs[-1]),
    "the square of x": ("x", lambda x: x * x),
    "the cube of x": ("x", lambda x: x**3),
    "the absolute value of x": ("x", abs),
    "the sum of a and b": ("a, b", lambda a, b: a + b),
    "the product of a and b": ("a, b", lambda a, b: a * b),
    "the larger of a and b": ("a, b", max),
    "the smaller of a and b": ("a, b", min),
}
_STEPS: dict[str, Callable[[int, int], int | bool]] = {
    "{k} more than {quantity}": lambda value, k: value + k,
    "{k} less than {quantity}": lambda value, k: value - k,
    "{k} times {quantity}": lambda value, k: k * value,
    "{k} minus {quantity}": lambda value, k: k - value,
    "{quantity} modulo {k}": lambda value, k: value % k,
    "whether {quantity} is above {k}": lambda value, k: value > k,
    "whether {quantity} is at most {k}": lambda value, k: value <= k,
    "whether {k} divides {quantity}": lambda value, k: value % k == 0,
}
_CONSTANTS = {1: range(2, 10)}


@dataclass(frozen=True)
class _Problem:
    quantity: str
    step: str
    k: int = field(repr=False)  # the split is decided by the repr


def rows(split: Split, count: int, seed: int, difficulty: int) -> list[Row]:
    """Up to `count` distinct problems of one split."""
    constants = level_of(_CONSTANTS, difficulty)

    def draw(rng: random.Random) -> _Problem:
        return _Problem(rng.choice(list(_QUANTITIES)), rng.choice(list(_STEPS)), rng.choice(constants))

    return draw_rows(draw, _row, split, count, seed)


def _row(problem: _Problem) -> Row:
    parameters, quantity = _QUANTITIES[problem.quantity]
    wanted = problem.step.format(k=problem.k, quantity=problem.quantity)
    rng = random.Random(wanted)
    inputs = [_arguments(parameters, rng) for _ in range(300)]
    # Each value of the quantity around the constant is tested, so that `>=` does not pass for `>`.
    near = {quantity(*arguments): arguments for arguments in inputs if abs(quantity(*arguments) - problem.k) <= 1}
    multiples = [arguments for arguments in inputs if quantity(*arguments) % problem.k == 0]
    tests = [
        f"assert f({', '.join(map(repr, arguments))}) == {_STEPS[problem.step](quantity(*arguments), problem.k)}"
        for arguments in [*inputs[:_TESTS], *near.values(), *multiples[:_TESTS]]
    ]
    return {
        "prompt": f"Write f({parameters}) that returns {wanted}.",
        "prefill": f"```python\ndef f({parameters}):\n    return",
        "tests": list(dict.fromkeys(tests)),
    }


def _arguments(parameters: str, rng: random.Random) -> list[Any]:
    if parameters == "xs":
        low = rng.randint(-9, 9)
        return [[rng.randint(low, low + 9) for _ in range(rng.randint(2, 11))]]
    return [rng.randint(-12, 12) for _ in parameters.split(",")]
