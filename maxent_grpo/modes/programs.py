"""`mode_key: code`: a program's syntax tree, but for comments, docstrings, layout and local names. Nothing is run."""

import ast
import re
import warnings

from maxent_grpo.modes.local_names import rename_locals
from maxent_grpo.rewards.programs import program_of

# Renaming and printing recurse. A fixed limit keeps a key from depending on how deep the caller's stack is.
_DEEPEST_TREE = 100
# A string or comment that is never closed runs to the end, so that no text is scanned twice.
_COMMENT = r"#(?!include|define)[^\n]*|//[^\n]*|/\*.*?(?:\*/|\Z)"
_TOKEN = re.compile(rf"""{_COMMENT}|("(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|\w+|\S)""", re.DOTALL)


def code_key(text: str) -> str:
    """The program in one spelling. What is not Python is compared by its tokens, without comments and layout."""
    program = program_of(text)
    # An indented start is the body of a function that the prompt began.
    source = f"def _():\n{program}" if program.startswith((" ", "\t")) else program
    try:
        return _respell(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two are how the parser refuses depth
        return " ".join(filter(None, _TOKEN.findall(program)))


def _respell(source: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # such as for an invalid escape in the model's string
        tree = ast.parse(source)
    level: list[ast.AST] = [tree]
    for _ in range(_DEEPEST_TREE):
        for node in level:
            _drop_docstrings(node)
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            rename_locals(tree)
            return ast.unparse(tree)
    raise RecursionError


def _drop_docstrings(node: ast.AST) -> None:
    """Any string that stands as a statement goes, since it serves as a comment."""
    for name in ("body", "orelse", "finalbody"):
        block = getattr(node, name, None)
        if isinstance(block, list) and block:
            block[:] = [statement for statement in block if not _is_bare_string(statement)] or [ast.Pass()]


def _is_bare_string(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(value, ast.Constant) and isinstance(value.value, str)
