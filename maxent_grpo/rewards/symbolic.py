"""The worker's program: one JSON request a line on standard input, one reply a line, until the parent is gone.

It changes SymPy and math-verify for its own process, so nothing else may call `main`.
"""

import json
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any

import math_verify.grader
import sympy
from sympy.parsing import sympy_parser

from maxent_grpo.rewards import expressions
from maxent_grpo.rewards.worker import CPU_SECONDS, MEMORY_BYTES, WALL_SECONDS

# Each request's function, and its reply to text that is not mathematics.
_OPERATIONS: dict[str, tuple[Callable[..., Any], Any]] = {
    "size": (expressions.size, ("unreadable", 0.0)),
    "value": (expressions.value, None),
    "equal": (expressions.equal, False),
}


class _OutOfTime(BaseException):
    """Not an Exception, which SymPy and math-verify would swallow."""


def main() -> None:
    logging.disable()  # math-verify warns that its own time limits are off
    _warm_up()
    _confine()
    _send("ready")
    for line in sys.stdin:
        _send(_serve(*json.loads(line)))


def _warm_up() -> None:
    """Pay for lazy imports and the parser's tables before any limit runs."""
    sympy.simplify(sympy.sin(sympy.Symbol("x")) ** 2 + 1)
    expressions.equal(r"\frac{\sqrt{2}}{2}(x+1)^2", r"(1, 2\pi]")


def _confine() -> None:
    # latex2sympy makes numbers by handing text to SymPy, whose parser ends in eval().
    sympy_parser.parse_expr = expressions.number_literal
    sys.addaudithook(_refuse_generated_code)
    math_verify.grader.sympy_numeric_eq = expressions.same_value
    signal.signal(signal.SIGPROF, _interrupt)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF, signal.SIGALRM])
    if sys.platform == "linux":
        limits = [limit for limit in resource.getrlimit(resource.RLIMIT_DATA) if limit != resource.RLIM_INFINITY]
        resource.setrlimit(resource.RLIMIT_DATA, (min([MEMORY_BYTES, *limits]),) * 2)


def _refuse_generated_code(event: str, _arguments: tuple[Any, ...]) -> None:
    """Stop every other eval() or exec() of these libraries, such as lambdify's, which prints names into source."""
    if event != "exec":
        return
    caller = sys._getframe(1).f_globals.get("__name__", "")
    # Polynomial arithmetic generates its code from the number of variables alone.
    if caller.startswith(("sympy", "latex2sympy", "math_verify")) and caller != "sympy.polys.monomials":
        raise PermissionError("The grader runs no generated code.")


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def _serve(operation: str, *answers: str) -> Any:
    function, if_unreadable = _OPERATIONS[operation]
    signal.alarm(WALL_SECONDS + 1)  # ends this process if it is stuck and the parent is no longer there to kill it
    try:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            return function(*answers)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (_OutOfTime, MemoryError, OverflowError, RecursionError):
        return None
    except Exception:  # noqa: BLE001 - latex2sympy raises a bare Exception for text that is not mathematics
        return if_unreadable
    finally:
        signal.alarm(0)


def _send(reply: Any) -> None:
    try:
        os.write(sys.stdout.fileno(), json.dumps(reply).encode() + b"\n")
    except BrokenPipeError:
        sys.exit()


if __name__ == "__main__":
    main()
