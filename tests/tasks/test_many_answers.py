"""The tasks whose valid answers are all known: numbers, countdown and coloring."""

from itertools import combinations, permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxent_grpo.errors import UserError
from maxent_grpo.tasks import coloring, countdown, numbers

REWARDS = {numbers: numbers.numbers_reward, countdown: countdown.countdown_reward, coloring: coloring.coloring_reward}
EVEN = {"low": 31, "high": 52, "divisor": 2, "remainder": 0}
TWELVE = {"numbers": [2, 3, 4, 6, 9, 10], "target": 12, "operands": 2, "operators": "+-*"}
PATH = {"nodes": 4, "edges": [[1, 2], [2, 3], [3, 4]]}

each_task = pytest.mark.parametrize("task", REWARDS, ids=lambda task: task.REWARD)


def pay(task, row, completion):
    (reward,) = REWARDS[task]([completion], **{key: [value] for key, value in row.items()})
    return reward


@each_task
@pytest.mark.parametrize("difficulty", [1, 2, 3])
def test_every_valid_answer_is_paid_in_any_wrapping_and_is_its_own_answer(task, difficulty):
    assert REWARDS[task].is_correctness
    for row in task.rows("train", 8, 0, difficulty):
        answers = task.valid_answers(row)
        assert row["answer"] in answers
        assert len({REWARDS[task].answer_key(answer, row) for answer in answers}) == row["num_valid_answers"] >= 3
        for answer in answers:
            chat = [{"role": "assistant", "content": answer}]
            for completion in (f" {answer}.", f"Not 0+0: \\boxed{{{answer}}}", f"0 <answer>{answer}</answer>", chat):
                assert pay(task, row, completion) == 1.0


@each_task
def test_splits_share_no_prompt_whatever_the_seeds(task):
    splits = [
        {row["prompt"] for seed in range(3) for row in task.rows(split, 64, seed, 1)}
        for split in ("train", "validation", "eval")
    ]
    assert not any(first & second for first, second in combinations(splits, 2))


@each_task
def test_rows_are_distinct_and_follow_the_seed(task):
    rows = task.rows("eval", 64, 1, 1)
    assert len({row["prompt"] for row in rows}) == 64
    assert rows == task.rows("eval", 64, 1, 1) != task.rows("eval", 64, 2, 1)


@each_task
def test_an_unknown_difficulty_is_refused(task):
    with pytest.raises(UserError, match=r"task_difficulty: 4 .*1, 2, 3"):
        task.rows("train", 1, 0, 4)


def test_a_small_split_gives_all_that_it_has():
    rows = numbers.rows("eval", 10_000, 0, 1)
    assert 64 < len(rows) < 200
    assert {row["num_valid_answers"] for row in rows} == {4, 5, 9, 10, 11}


@pytest.mark.parametrize(
    ("task", "row", "paid", "unpaid"),
    [
        (
            numbers,
            EVEN,
            [" 32, 33", "52", "**40**", "40.0", "040"],
            ["33 or 34", "30", "54", "40.5", "-40", "40,000", "", "4" * 5_000],
        ),
        (
            countdown,
            TWELVE,
            ["3+9", "12 = 3 x 4", r"2 \times 6", "(10 + 2) = 12", "4 × 3\n5"],
            ["12", "6 + 6", "5 + 7", "2 + 4 + 6", "3 + 4", "3 + 9.5", "3 ** 4", "9 / 0", "(3 + 9", "1+" * 5_000 + "1"],
        ),
        (
            coloring,
            PATH,
            ["RGRG", "red, green, blue and red.", "1: R\n2: G\n3: R\n4: B", "r g r g", "R G R G. B is spare"],
            ["R R G B", "R G R", "R G R G B", "R G Y G", "R G R yellow", ""],
        ),
    ],
    ids=["numbers", "countdown", "coloring"],
)
def test_only_right_answers_are_paid(task, row, paid, unpaid):
    assert [text for text in paid + unpaid if pay(task, row, text)] == paid


def test_countdown_executes_nothing(tmp_path):
    assert pay(countdown, TWELVE, f"open({str(tmp_path / 'made')!r}, 'w') and 0") == 0.0
    assert not (tmp_path / "made").exists()


def test_equivalent_answers_have_one_key():
    key = countdown.countdown_reward.answer_key
    assert key("9+3", TWELVE) == key("(3) + 9", TWELVE) != key("3 * 4", TWELVE)
    assert key("8 - (5 - 2)", TWELVE) == key("2 + 8 - 5", TWELVE)
    key = coloring.coloring_reward.answer_key
    assert key("B R B G", PATH) == key("red green red blue", PATH) != key("R G R G", PATH)
    assert numbers.numbers_reward.answer_key(" 040.0!", EVEN) == "40"


def test_solvers_find_the_answers_worked_out_by_hand():
    assert numbers.valid_answers(EVEN | {"divisor": 5}) == ["35", "40", "45", "50"]
    assert countdown.valid_answers(TWELVE) == ["2 * 6", "2 + 10", "3 * 4", "3 + 9"]
    # A path of four nodes has 3 * 2 * 2 * 2 colourings, and each has 6 namings.
    assert coloring.valid_answers(PATH) == ["R G R G", "R G R B", "R G B R", "R G B G"]


def test_the_countdown_solver_misses_no_paid_expression():
    for row in countdown.rows("eval", 2, 0, 2):
        texts = [
            layout.format(*chosen, *signs)
            for chosen in permutations(row["numbers"], 3)
            for signs in product("+-*", repeat=2)
            for layout in ("({0} {3} {1}) {4} {2}", "{0} {3} ({1} {4} {2})")
        ]
        keys = {countdown.countdown_reward.answer_key(text, row) for text in texts if pay(countdown, row, text)}
        assert len(keys) == row["num_valid_answers"]


def test_the_coloring_solver_counts_a_sixth_of_all_proper_colourings():
    for row in coloring.rows("eval", 8, 0, 1):
        proper = [c for c in product("RGB", repeat=5) if all(c[a - 1] != c[b - 1] for a, b in row["edges"])]
        assert len(proper) == 6 * row["num_valid_answers"]


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, database=None)
@given(st.text("0123456789+-*/() .,RGBx\n{}\\٣", max_size=30))
def test_any_text_gets_a_reward(text):
    assert {pay(numbers, EVEN, text), pay(countdown, TWELVE, text), pay(coloring, PATH, text)} <= {0.0, 1.0}


def test_a_key_reads_the_prefill_as_its_reward_does():
    row = EVEN | {"prompt": "Name one. It is 4", "prefill": "It is 4"}
    assert numbers.numbers_reward.answer_key("0.", row) == "40"
