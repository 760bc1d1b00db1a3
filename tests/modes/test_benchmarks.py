"""The figures of docs/modes.md that a program can make: MBPP's programs and GSM8K's solutions, changed by rule."""

import ast
import json
import re
import symtable
import warnings

import pytest

from maxent_grpo.modes.rules import build_rule
from tests.support import BENCHMARK_DATA, needs_benchmarks

pytestmark = needs_benchmarks
NOTE = re.compile(r"<<[^<>]*=([^<>=]*)>>")


def column(name, key):
    return [json.loads(line)[key] for line in (BENCHMARK_DATA / name / "test.jsonl").read_text("utf-8").splitlines()]


def together(rule, pairs):
    """How many of the pairs are one mode, and how many pairs there are."""
    found = build_rule(rule).label_groups([(list(pair), {}) for pair in pairs if None not in pair])
    return sum(first == second for first, second in found), len(found)


def parse(program):
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(program)


def reworded_program(program):
    """New layout, comments, and new names for what Python's own symbol table finds to be variables of functions."""
    tree = parse(program)
    tables, variables, others = [symtable.symtable(ast.unparse(tree), "program", "exec")], set(), set()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            is_variable = table.get_type() == "function" and not symbol.is_global()
            is_plain = not (symbol.is_imported() or symbol.is_namespace())
            (variables if is_variable and is_plain else others).add(symbol.get_name())
    others |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.keyword)}
    for node in ast.walk(tree):
        for field in {ast.Name: ["id"], ast.arg: ["arg"], ast.ExceptHandler: ["name"]}.get(type(node), []):
            if getattr(node, field) in variables - others:
                setattr(node, field, f"my_{getattr(node, field)}")
    return '"""A solution."""\n' + ast.unparse(tree).replace("\n", "  # ok\n\n")


def with_another_operator(program):
    tree = parse(program)
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp):
            node.op = ast.Sub() if isinstance(node.op, ast.Add) else ast.Add()
            return ast.unparse(tree)
    return None


def with_parameters_swapped(program):
    tree = parse(program)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and len(node.args.args) > 1:
            node.args.args.reverse()
            return ast.unparse(tree)
    return None


@pytest.mark.parametrize(
    ("change", "expected"),
    [(reworded_program, (500, 500)), (with_another_operator, (0, 307)), (with_parameters_swapped, (0, 217))],
)
def test_code_on_mbpp(change, expected):
    assert together("code", [(program, change(program)) for program in column("mbpp", "code")]) == expected


def without_notes(solution):
    return NOTE.sub("", solution)


def pairs_with_one_answer(solutions):
    """Solutions of different problems that end in the same number."""
    by_answer = {}
    for solution in solutions:
        by_answer.setdefault(solution.rpartition("####")[2], []).append(without_notes(solution))
    return [pair for same in by_answer.values() for pair in zip(same[::2], same[1::2], strict=False)]


def test_steps_on_gsm8k():
    solutions = column("gsm8k", "answer")
    same, total = together("steps", [(solution, without_notes(solution)) for solution in solutions])
    assert same / total > 0.98
    same, total = together("steps", pairs_with_one_answer(solutions))
    assert same / total < 0.01
