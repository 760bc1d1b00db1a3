"""`dataset_mixture`: which rows it takes, and which rewards pay them."""

import pytest
from datasets import Dataset, concatenate_datasets

from maxent_grpo.data.prompts import render
from maxent_grpo.data.routing import RewardUse
from maxent_grpo.errors import UserError

ACCURACY = RewardUse("accuracy", "accuracy_reward", is_built_in=True, needs_gold=True)
TESTS = RewardUse("unit_tests", "unit_tests_reward", is_built_in=True, needs_gold=False)
FORMAT = RewardUse("format", "format_reward", is_built_in=True, needs_gold=False)
NUMBERS = RewardUse("numbers", "numbers_reward", is_built_in=True, needs_gold=False)
MINE = RewardUse("mine.py:judge", "judge", is_built_in=False, needs_gold=False)


@pytest.fixture
def mix(load):
    def mix(*sets, seed=0, test_split_size=None, **settings):
        entries = [entry | {"id": str(entry["id"])} if isinstance(entry, dict) else str(entry) for entry in sets]
        mixture = {"datasets": entries, "seed": seed, "test_split_size": test_split_size}
        return load(None, dataset_mixture=mixture, **settings)

    return mix


@pytest.fixture
def sums(jsonl):
    return jsonl("sums/train.jsonl", *(f"sum {number}" for number in range(20)))


@pytest.fixture
def programs(jsonl):
    rows = ({"text": f"program {number}", "test_list": ["assert f()"], "solution": "def f"} for number in range(10))
    return jsonl("programs.jsonl", *rows)


def skipped(dataset):
    return {row["source"]: row.get("skip_rewards") for row in dataset}


def test_rows_are_those_that_shuffling_and_splitting_with_datasets_gives(mix, sums, jsonl):
    other = jsonl("other.jsonl", *(f"other {number}" for number in range(9)))
    data = mix({"id": sums, "weight": 0.5}, other, seed=3, test_split_size=0.3)
    first = Dataset.from_dict({"q": [f"sum {number}" for number in range(20)]}).shuffle(seed=3).select(range(10))
    second = Dataset.from_dict({"q": [f"other {number}" for number in range(9)]})
    expected = concatenate_datasets([first, second]).shuffle(seed=3).train_test_split(test_size=0.3, seed=3)
    assert data.train["prompt"] == list(expected["train"]["q"])
    for source, word in (("sums", "sum"), ("other", "other")):
        assert data.eval[source]["prompt"] == [text for text in expected["test"]["q"] if text.startswith(word)]
        assert set(data.eval[source]["source"]) == {source}


def test_the_held_out_rows_do_not_depend_on_which_are_dropped(mix, sums, plain_tokenizer):
    held_out = set(mix(sums, test_split_size=8).eval["sums"]["prompt"])
    data = mix(
        sums, test_split_size=8, tokenizer=plain_tokenizer, use_chat_template=False, max_prompt_length=6, train=False
    )
    assert set(data.eval["sums"]["prompt"]) == {prompt for prompt in held_out if len(prompt) == 5}
    assert (len(held_out), data.train) == (8, None)


def test_each_set_finds_its_own_columns_and_keeps_their_types(mix, jsonl, write, tmp_path):
    Dataset.from_list([{"task": "c", "gold": 3, "level": [1], "tags": ["x"], "junk": 0}]).to_parquet(
        tmp_path / "c.parquet"
    )
    data = mix(
        jsonl("a.jsonl", {"problem": "a", "solution": 1, "level": 5, "source": "aops"}),
        {"id": write("b.csv", "Question;Answer;level\nb;2;hard\n"), "name": "quiz", "prompt_template": "{prompt}!"},
        {"id": tmp_path / "c.parquet", "columns": ["task", "gold", "level", "tags"], "prompt_column": "task"},
        prompt_template="{prompt}?",
    )
    fields = ("prompt", "answer", "level", "tags", "source", "original_source")
    assert sorted(tuple(row[field] for field in fields) for row in data.train) == [
        ("a?", "1", 5, None, "a", "aops"),
        ("b!", "2", "hard", None, "quiz", None),
        ("c?", "3", [1], ["x"], "c", None),
    ]
    assert "junk" not in data.train.column_names


def test_a_limit_counts_rows_of_the_shuffled_whole(mix, sums, jsonl):
    sets = (sums, jsonl("other.jsonl", *"abcdefghij"))
    assert mix(*sets, max_train_samples=7).train["prompt"] == mix(*sets).train["prompt"][:7]


def test_a_set_with_a_prefill_beside_one_without_gives_one_kind_of_prompt(mix, jsonl, chat_tokenizer):
    opened = jsonl("a.jsonl", {"prompt": "a", "answer": 1, "prefill": "So"})
    data = mix(
        opened, {"id": jsonl("b.jsonl", "b"), "system_prompt": None}, tokenizer=chat_tokenizer, system_prompt="s"
    )
    assert len({type(prompt) for prompt in data.train["prompt"]}) == 1
    texts = sorted(render(prompt, chat_tokenizer).removeprefix("<s>") for prompt in data.train["prompt"])
    assert texts == ["[system]s[user]a[assistant]So", "[user]b[assistant]"]


def test_a_built_in_reward_pays_the_sets_of_its_kind(mix, sums, programs):
    data = mix(sums, programs, "task:numbers", rewards=[ACCURACY, TESTS, NUMBERS, FORMAT, MINE])
    assert skipped(data.train) == {
        "sums": ["unit_tests_reward", "numbers_reward"],
        "programs": ["accuracy_reward", "numbers_reward"],
        "numbers": ["accuracy_reward", "unit_tests_reward"],
    }
    assert len(data.train) == 20 + 10 + 512


def test_a_set_may_claim_a_reward_and_its_benchmark_follows(mix, sums, jsonl):
    poems = {"id": jsonl("poems.jsonl", {"prompt": "a"}), "reward_funcs": ["mine.py:judge"], "prompt_template": "{}!"}
    benchmarks = [str(jsonl("poems/test.jsonl", {"prompt": "b"})), str(jsonl("quiz.jsonl", "c"))]
    data = mix(sums, poems, rewards=[ACCURACY, FORMAT, MINE], eval_dataset_name=benchmarks)
    assert skipped(data.train) == {"sums": ["judge"], "poems": ["accuracy_reward", "format_reward"]}
    assert [(rows[0]["prompt"], skipped(rows)) for rows in data.eval.values()] == [
        ("b!", {"poems": ["accuracy_reward", "format_reward"]}),
        ("c", {"quiz": ["judge"]}),
    ]


def test_an_evaluation_split_is_that_split_of_every_set(mix, jsonl, tmp_path):
    for name in ("a/train", "a/test", "b/train", "b/test"):
        jsonl(f"{name}.jsonl", name)
    data = mix(tmp_path / "a", tmp_path / "b", eval_dataset_split="test")
    assert {name: rows["prompt"] for name, rows in data.eval.items()} == {"a": ["a/test"], "b": ["b/test"]}


def test_without_a_mixture_a_reward_is_kept_only_from_a_set_that_it_cannot_read(load, sums, jsonl):
    code = jsonl("code.jsonl", {"prompt": "a", "tests": ["assert f()"]})
    data = load(sums, eval_dataset_name=[str(sums), str(code)], rewards=[ACCURACY], eval_rewards=[ACCURACY, TESTS])
    assert "skip_rewards" not in data.train.column_names
    assert [rows[0]["skip_rewards"] for rows in data.eval.values()] == [["unit_tests_reward"], ["accuracy_reward"]]
    assert "skip_rewards" not in load("task:numbers", rewards=[NUMBERS, ACCURACY]).train.column_names
    both = jsonl("both.jsonl", {"prompt": "a", "tests": ["assert f()"]}, {"prompt": "b", "answer": 1})
    assert load(both, rewards=[ACCURACY, TESTS]).train["answer"] == ["", "1"]


@pytest.mark.parametrize(
    ("entry", "settings", "message"),
    [
        ({"wieght": 1}, {}, r"set 1: 'wieght' is not known. Did you mean 'weight'"),
        ({"weight": 2}, {}, r"set 1: weight: .*less than or equal to 1"),
        ({"weight": 0.01}, {}, "leaves none of"),
        ({"columns": ["question", "anwser"]}, {}, r"columns of .*Did you mean 'answer'"),
        ({"reward_funcs": "format"}, {"rewards": [ACCURACY]}, r"'format' is not known"),
        ({}, {"rewards": [TESTS]}, "is paid by no reward"),
        ({}, {"test_split_size": 20}, "holds out 20 of 20 rows"),
        ({}, {"prompts_per_batch": 21}, r"dataset_mixture: it has 20 usable rows"),
    ],
)
def test_a_mistake_in_a_mixture_is_named(mix, sums, entry, settings, message):
    with pytest.raises(UserError, match=message):
        mix({"id": sums} | entry, **settings)


@pytest.mark.parametrize("mixture", [{}, {"datasets": []}, {"datasets": [3]}, {"datasets": [{"weight": 1}]}, {"a": 1}])
def test_a_mixture_of_another_shape_is_refused(load, mixture):
    with pytest.raises(UserError, match=r"^dataset_mixture"):
        load(None, dataset_mixture=mixture)
