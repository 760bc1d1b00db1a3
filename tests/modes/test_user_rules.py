"""A user's `mode_key` and `mode_clusters`."""

import asyncio
import sys
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest

from maxent_grpo.errors import UserError
from maxent_grpo.modes.rules import build_rule


@dataclass
class Route:
    stops: set


def test_a_key_sees_each_groups_own_row():
    rule = build_rule(lambda text, row: text[: row["letters"]])
    assert rule.keyed
    groups = [(["ab", "ac"], {"letters": 1}), ([], {}), (["ab", "ac"], {"letters": 2})]
    assert rule.label_groups(groups) == [["a", "a"], [], ["ab", "ac"]]


def test_equal_keys_and_no_others_share_a_label():
    modes = [
        [1, 1.0, np.int64(1), Fraction(1)],
        [0.5, Fraction(1, 2)],
        [10**5000],
        [float("inf")],
        [None, None],
        ["a", np.str_("a")],
        ["a "],
        ["a\n"],
        [""],
        [(1, 2), [1, 2], np.array([1, 2])],
        [(2, 1)],
        [("1", "2")],
        [{8, 0}, frozenset([0, 8])],
        [Counter("ab"), {"b": 1, "a": 1}],
        [Route({8, 0}), Route({0, 8})],
    ]
    rule = build_rule(lambda text, row: row["keys"][int(text)])
    found = rule.label_groups([([str(place) for place in range(len(keys))], {"keys": keys}) for keys in modes])
    assert [len(set(labels)) for labels in found] == [1] * len(modes)
    assert len({labels[0] for labels in found}) == len(modes)


def test_functions_are_read_from_a_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("def key(text, row): return len(text)\ndef judge(texts, row): return map(len, texts)")
    groups = [(["ab", "c", "de"], {})]
    assert build_rule(f"{path}:key").label_groups(groups) == [["2", "1", "2"]]
    rule = build_rule("text", mode_clusters=f"{path}:judge")
    assert (rule.name, rule.keyed, rule.label_groups(groups)) == (f"{path}:judge", False, [["ab", "c", "ab"]])


def test_a_judge_may_part_copies_and_is_not_asked_about_a_lone_text():
    asked = []

    def judge(texts, row):
        asked.append(texts)
        return np.arange(len(texts))

    copies, lone, empty = build_rule("text", mode_clusters=judge).label_groups([(["a"] * 3, {}), (["b"], {}), ([], {})])
    assert (len(set(copies)), copies[0], lone, empty, asked) == (3, "a", ["b"], [], [["a"] * 3])


def test_async_judges_run_together_on_one_loop_even_in_a_notebook():
    barrier = asyncio.Barrier(3)

    async def judge(texts, row):
        await asyncio.wait_for(barrier.wait(), 60)
        return [text.lower() for text in texts]

    async def notebook_cell():
        return rule.label_groups(groups)

    rule, groups = build_rule("text", mode_clusters=judge), [(["A", "b", "a"], {})] * 3
    assert rule.label_groups(groups) == asyncio.run(notebook_cell()) == [["A", "b", "A"]] * 3


def missing_column(texts, row):
    return row["absent"]


async def async_missing_column(texts, row):
    return row["absent"]


async def leaves(texts, row):
    sys.exit(3)


@pytest.mark.parametrize(
    ("judge", "message"),
    [
        (missing_column, r"'missing_column' raised KeyError: 'absent' \(at .*test_user_rules.py, line \d+\)"),
        (async_missing_column, "'async_missing_column' raised KeyError"),
        (leaves, r"'leaves' raised .*exit\(3\)"),
        (lambda texts, row: (row["absent"] for _ in texts), "raised KeyError"),
        (lambda texts, row: [0], "returned 1 labels for 2 texts"),
        (lambda texts, row: None, "returned None. It must return a list"),
        (lambda texts, row: "ab", "returned 'ab'. It must return a list"),
        (lambda texts, row: [object(), object()], "cannot be compared between processes"),
    ],
)
def test_a_faulty_function_is_named(judge, message):
    rule = build_rule("text", mode_clusters=judge)
    with pytest.raises(UserError, match=f"mode_clusters: .*{message}"):
        rule.label_groups([(["a", "b"], {})])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (lambda text: text, r"two arguments, \(text, row\)"),
        ("absent.py:key", "cannot import absent.py"),
        ("json:lods", "Did you mean 'loads'"),
        (3, "not a function"),
    ],
)
def test_a_key_that_cannot_work_is_refused_at_once(key, message):
    with pytest.raises(UserError, match=f"mode_key.*{message}"):
        build_rule(key)
