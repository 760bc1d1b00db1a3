"""A row's tests, in the form in which the sandbox runs them. The tests are the user's; they too run only in there."""

import ast
import builtins
import site
import sys
import warnings
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any, ClassVar

from maxent_grpo.errors import UserError
from maxent_grpo.sandbox.inside import judge

_FILE_NAME = "tests.py"


@dataclass(frozen=True)
class Assertions:
    """Pieces of Python that use the program's names. They run in order, after `setup`, in one namespace."""

    kind: ClassVar[str] = "assertions"
    cases: tuple[str, ...]
    setup: str = ""

    def passing_verdicts(self) -> list[str]:
        return [judge.PASSED] * len(self.cases)

    def payload(self) -> dict[str, Any]:
        """Raises `UserError` for tests that no program could pass, or that would be passed without being run."""
        with warnings.catch_warnings(action="ignore"):  # published tests hold many an invalid escape such as "\\d"
            trees = [_parse(text) for text in (self.setup, *self.cases)]
            setup, *cases = (compile(tree, _FILE_NAME, "exec", dont_inherit=True, optimize=0) for tree in trees)
        _check_imports(trees)
        nodes = [node for tree in trees for node in ast.walk(tree)]
        read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        free = read - {name for node in nodes for name in _names_bound_by(node)}
        dotted = {
            node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
        }
        modules = free & dotted & sys.stdlib_module_names
        imports_program = any("solution" in _modules_imported_by(node) for node in nodes)
        return {
            "setup": setup,
            "cases": [(code, _uncalled_tests(tree, read)) for code, tree in zip(cases, trees[1:], strict=True)],
            "modules": sorted(modules),
            # Tests that name nothing but built-ins ask for a function with such a name, as `sum(10, 15) == 6` does.
            "overridden": [] if imports_program or free - modules - set(vars(builtins)) else sorted(free - modules),
        }


@dataclass(frozen=True)
class InputsAndOutputs:
    """Pairs of what the program reads on standard input and what it must print. It is started anew for each."""

    kind: ClassVar[str] = "inputs"
    cases: tuple[tuple[str, str], ...]

    def passing_verdicts(self) -> list[str]:
        return [f"{judge.PRINTED} {judge.digest(output.encode())}" for _, output in self.cases]

    def payload(self) -> list[bytes]:
        """The inputs alone: what is expected never enters the sandbox."""
        return [text.encode() for text, _ in self.cases]


Suite = Assertions | InputsAndOutputs


def package_folders() -> list[str]:
    """Where programs and tests may import from, besides the standard library."""
    return site.getsitepackages()


def _parse(text: str) -> ast.Module:
    try:
        tree = ast.parse(text)
        compile(tree, _FILE_NAME, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"The test {text[:80]!r} is not Python: {error}. Mend it or drop its row.") from None
    # A bare `f(1) == 2` is meant as an assertion, and as a statement it would pass whatever f returns.
    for index, statement in enumerate(tree.body):
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
            tree.body[index] = ast.copy_location(ast.Assert(statement.value), statement)
    return tree


def _check_imports(trees: list[ast.Module]) -> None:
    for module in (name for tree in trees for node in tree.body for name in _modules_imported_by(node)):
        package = module.partition(".")[0]
        is_known = package == "solution" or package in sys.stdlib_module_names
        if not is_known and not PathFinder.find_spec(package, package_folders()):
            raise UserError(
                f"The tests import {package}, which the sandbox lacks. It has the standard library, what pip has "
                "installed in this environment, and the program itself as `solution`."
            )


def _names_bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
            return [name]
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.alias(name=name, asname=alias):
            return [alias or name.partition(".")[0]]
    return []


def _modules_imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module or "."] if isinstance(node, ast.ImportFrom) else []


def _uncalled_tests(tree: ast.Module, read: set[str]) -> list[str]:
    """The functions and classes that are left for pytest or unittest to find."""
    names = []
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            is_case = any(ast.unparse(base).endswith("TestCase") for base in node.bases)
            names += [node.name] if is_case or (node.name.startswith("Test") and node.name not in read) else []
        elif isinstance(node, ast.FunctionDef) and node.name.startswith(("test", "check")) and node.name not in read:
            if len(node.args.args) > len(node.args.defaults):
                raise UserError(
                    f"The tests define {node.name}({ast.unparse(node.args)}) and never call it. Call it in the tests, "
                    "or give `check(candidate)` an `entry_point` column. pytest's fixtures and parameters are not run."
                )
            names.append(node.name)
    return names
