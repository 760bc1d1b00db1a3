import re

from maxent_grpo.rewards import unit_tests_reward
from maxent_grpo.tasks import functions
from tests.sandboxing import needs_sandbox

SPLITS = {split: functions.rows(split, 1000, 0, 1) for split in ("train", "validation", "eval")}
# A problem's wording, then a right answer and a near miss.
ANSWERS = {
    "the largest item of xs, plus 3": ("3 + sorted(xs)[-1]", "xs[-1] + 3"),
    "the second item of xs, times 2": ("xs[1] + xs[1]", "xs[2 % len(xs)] * 2"),
    "the absolute value of x, modulo 2": ("x % 2", "abs(x)"),
    "whether the length of xs is greater than 9": ("len(xs) >= 10", "len(xs) >= 9"),
    "whether the smaller of a and b is less than 4": ("a < 4 or b < 4", "a < 4"),
    "whether the product of a and b equals 7": ("a * b == 7", "a * b >= 7"),
}


def test_no_kind_of_problem_is_in_two_splits_even_with_another_constant():
    kinds = [{re.sub(r"\d", "", row["prompt"]) for row in rows} for rows in SPLITS.values()]
    assert min(map(len, kinds)) > 10
    assert len(set.union(*kinds)) == sum(map(len, kinds))


def test_no_constant_passes_a_problems_tests():
    rows = [row for rows in SPLITS.values() for row in rows]
    assert [row["prompt"] for row in rows if len({test.split("==")[1] for test in row["tests"]}) < 2] == []


@needs_sandbox
def test_the_tests_pass_a_right_function_and_fail_a_near_miss():
    by_wording = {row["prompt"].partition("returns ")[2][:-1]: row for rows in SPLITS.values() for row in rows}
    rows = [by_wording[wording] for wording in ANSWERS for _ in range(2)]
    completions = [f" {answer}\n" for pair in ANSWERS.values() for answer in pair]
    columns = {name: [row[name] for row in rows] for name in ("tests", "prefill")}
    assert unit_tests_reward(completions, prompts=columns["prefill"], **columns) == [1, 0] * len(ANSWERS)
