"""Run a row's tests, in a namespace where a name that they do not define is the program's."""

from __future__ import annotations

import builtins
import sys
import types

from .remote import Peer, Remote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PROGRAM_HANDLE = 0


class _Names(dict[str, object]):
    """The built-in names, and behind them the program's. So a program cannot redefine `abs` or `set` for the tests."""

    def __init__(self, program: Remote, overridden: list[str]) -> None:
        super().__init__(vars(builtins))
        self._program = program
        self.update({name: getattr(program, name) for name in overridden if hasattr(program, name)})

    def __missing__(self, name: str) -> Any:
        try:
            return getattr(self._program, name)
        except AttributeError:
            raise KeyError(name) from None


def namespace(peer: Peer, modules: list[str], overridden: list[str]) -> dict[str, Any]:
    """The tests' globals. They get their own `modules`, and the program's version of the built-ins in `overridden`."""
    program = Remote(peer, PROGRAM_HANDLE)
    bool(program)  # it is answered once the program has run to its end
    solution = sys.modules["solution"] = types.ModuleType("solution")
    vars(solution)["__getattr__"] = program.__getattr__
    tests = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(tests).update({name: __import__(name) for name in modules}, __builtins__=_Names(program, overridden))
    return vars(tests)


def passes(code: types.CodeType, uncalled: list[str], names: dict[str, Any]) -> bool:
    """Whether a piece of the tests runs to its end, and so do the test functions and classes that it only defines."""
    try:
        exec(code, names)
        for name in uncalled:
            _run_test(names[name])
    except SystemExit as exit:  # the tests' own, as from unittest.main(); a program's ends only its own process
        return not exit.code
    except BaseException:  # noqa: BLE001  (pytest's failures are not Exceptions)
        return False
    return True


def _run_test(test: Any) -> None:
    unittest = sys.modules.get("unittest")
    if not isinstance(test, type):
        test()
    elif unittest and issubclass(test, unittest.TestCase):
        assert unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult()).wasSuccessful()
    else:
        for method in [name for name in dir(test) if name.startswith("test")]:
            getattr(test(), method)()
