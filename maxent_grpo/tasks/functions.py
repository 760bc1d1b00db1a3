"""`task:functions`: "Write f(xs) that returns the largest item of xs, plus 3." Unit tests judge the function.

A problem applies a step to a quantity. The splits part these pairs, so evaluation asks for pairs never trained on.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from maxent_grpo.tasks.puzzles import Row, Split, draw_rows, level_of

REWARD: str | None = None  # programs run only when a recipe names `unit_tests` itself

_RANDOM_TESTS = 9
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
    "{quantity}, plus {k}": lambda value, k: value + k,
    "{quantity}, minus {k}": lambda value, k: value - k,
    "{quantity}, times {k}": lambda value, k: value * k,
    "{quantity}, modulo {k}": lambda value, k: value % k,
    "whether {quantity} is greater than {k}": lambda value, k: value > k,
    "whether {quantity} is less than {k}": lambda value, k: value < k,
    "whether {quantity} equals {k}": lambda value, k: value == k,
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


def _row(problem: _Problem) -> Row | None:
    parameters, quantity = _QUANTITIES[problem.quantity]
    wanted = problem.step.format(k=problem.k, quantity=problem.quantity)
    inputs, by_value = _inputs(problem.quantity)
    # The values of the quantity next to the constant are tested too, so that `>=` does not pass for `>`.
    nearest = sorted(by_value, key=lambda value: abs(value - problem.k))[:3]
    tested = [*random.Random(wanted).sample(inputs, _RANDOM_TESTS), *(by_value[value] for value in nearest)]
    results = [_STEPS[problem.step](quantity(*arguments), problem.k) for arguments in tested]
    if len(set(results)) == 1:  # no square equals 3, and `return False` should not be paid
        return None
    tests = [
        f"assert f({', '.join(map(repr, arguments))}) == {result}"
        for arguments, result in zip(tested, results, strict=True)
    ]
    return {
        "prompt": f"Write f({parameters}) that returns {wanted}.",
        "prefill": f"```python\ndef f({parameters}):\n    return",
        "tests": list(dict.fromkeys(tests)),
    }


@cache
def _inputs(name: str) -> tuple[list[list[Any]], dict[int, list[Any]]]:
    """Arguments to test a quantity on, and one of them for each value that it takes there."""
    parameters, quantity = _QUANTITIES[name]
    rng = random.Random(name)
    inputs = [_arguments(parameters, rng) for _ in range(2000)]
    return inputs, {quantity(*arguments): arguments for arguments in inputs}


def _arguments(parameters: str, rng: random.Random) -> list[Any]:
    if parameters == "xs":
        low = rng.randint(-9, 9)
        return [[rng.randint(low, low + 9) for _ in range(rng.randint(2, 11))]]
    return [rng.randint(-12, 12) for _ in parameters.split(",")]
