"""ModeBench through its own checker, on rows of our own in its layout."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from datasets import Dataset

from maxent_grpo.errors import UserError
from maxent_grpo.recipe.paths import bundled_recipes
from maxent_grpo.tasks import modebench
from maxent_grpo.tasks.modebench import modebench_reward
from scripts import blind_guessing
from tests.support import save_tiny_model

api = pytest.importorskip("modebench.api")


def published(domain, problem, modes, **reference):
    answer = json.dumps({"verifier": domain, **reference})
    return {"problem": problem, "answer": answer, "modebench_task": domain, "answer_mode_count": modes}


# Vertices 1, 2 and 3 form a triangle, and 3 may not have the colour of 4: 123, 213, 132 and 312 are right.
GRAPH = published(
    "graph_coloring", "Colour ???1.", 4, n=4, edges=[[1, 2], [1, 3], [2, 3], [3, 4]], partial_colors=[None] * 3 + [1]
)
SUM = published("countdown", "Make 31 from 7, 11 and 13.", 3, numbers=[7, 11, 13], target=31)


def pay(row, *completions, **columns):
    return modebench_reward(
        list(completions), **{key: [value] * len(completions) for key, value in (row | columns).items()}
    )


def test_the_reward_is_the_checkers_verdict_on_the_reply_with_its_prefill():
    assert pay(GRAPH, r"\boxed{123}", r"\boxed{321}", r"\boxed{112}", r"\boxed{12}", "") == [1, 0, 0, 0, 0]
    assert pay(SUM, "13 + 7 + 11}", "13 + 18}", "13 + 7 - 11}", prefill=r"\boxed{", prompts=r"Go. \boxed{") == [1, 0, 0]
    assert pay(GRAPH | {"modebench_task": None}, r"\boxed{123}") == [None]


def test_a_mode_is_the_checkers_key():
    keys = [modebench_reward.answer_key(rf"\boxed{{{text}}}", SUM) for text in ("7+11+13", "13+(11+7)", "7+(11+13)")]
    assert keys[0] == keys[1] == "countdown:add(13,add(11,7))" != keys[2]


def test_a_checker_that_breaks_off_leaves_the_reply_unscored_for_that_once(monkeypatch, caplog):
    with monkeypatch.context() as broken:
        broken.setattr(api, "grade", lambda *_: {"status": "timeout", "verified": False, "canonical_key": None})
        assert pay(GRAPH, r"Only here: \boxed{123}") == [None]
        with pytest.raises(UserError, match=r"checker does not answer \(timeout\)"):
            modebench.messages("Why?", "countdown", '{"numbers": [2], "target": 2}', 1)
    assert "timeout" in caplog.text
    assert pay(GRAPH, r"Only here: \boxed{123}") == [1]


def test_each_of_the_five_domains_is_graded_under_its_name_or_its_verifiers():
    examples = json.loads(Path(api.__file__).with_name("walkthrough.json").read_text())["records"]
    assert len({example["domain"] for example in examples}) == 5
    for example in examples:
        for name in (example["domain"], example["answer"]["verifier"]):
            replies = example["responses"]
            assert pay({"answer": example["answer"], "modebench_task": name}, *replies) == [1, 1, 0, 0], name


def test_without_the_package_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "modebench.api", None)
    modebench._api.cache_clear()
    with pytest.raises(UserError, match=r"maxent-grpo\[modebench\]"):
        modebench.messages("Why?", "countdown", '{"numbers": [1], "target": 1}', 1)


def test_blind_guessing_by_hand():
    assert blind_guessing.figures([GRAPH], blind_guessing.digits) == pytest.approx((4 / 27, 1 - (23 / 27) ** 8, 3 / 4))
    sums = blind_guessing.GUESSERS["countdown"]["only + and -"]
    assert blind_guessing.figures([SUM], sums) == pytest.approx((1 / 4, 1 - (3 / 4) ** 8, 2 / 3))


def test_the_guesser_without_edges_repeats_what_was_right_beside_the_same_colours():
    guesses = blind_guessing.without_edges([GRAPH])
    assert set(guesses({"partial_colors": [2, None, None, None]})) == {"123", "132", "213", "231", "312", "321"}
    assert blind_guessing.figures([GRAPH], guesses) == pytest.approx((4 / 6, 1 - (2 / 6) ** 8, 3 / 4))
    assert len(set(guesses({"partial_colors": [2, 2, None, None, None]}))) == 27


@pytest.mark.parametrize("layout", ["to_parquet", "to_json"])
def test_the_recipe_trains_on_a_folder_with_the_benchmarks_prompt_and_counts_its_modes(place, layout):
    for split, problem in (("train", "Colour ???1."), ("dev", "Not this."), ("eval", "Now colour ???1.")):
        name = f"graph/{split}.{'parquet' if layout == 'to_parquet' else 'jsonl'}"
        Path(name).parent.mkdir(exist_ok=True)
        getattr(Dataset.from_list([GRAPH | {"problem": f"{problem} {n}"} for n in range(4)]), layout)(name)
    model = save_tiny_model(Path("model"), max_position_embeddings=1024, num_hidden_layers=1)
    small = ["--max_steps", "1", "--model_name_or_path", str(model), "--output_dir", "run"]
    outcome = place.main("train", "modebench-graph", "--dataset_name", "graph", *small)
    assert outcome.status == 0, outcome.err
    first = json.loads(Path("run/evaluations/eval_step_000001.json").read_text())["prompts"][0]["row"]
    task = api.Task(
        id="", level=1, domain="graph_coloring", problem="Now colour ???1. 0", answer=json.loads(GRAPH["answer"])
    )
    assert all(message["content"] in str(first["prompt"]).replace("\\\\", "\\") for message in api.make_prompt(task))
    assert first["num_valid_answers"] == 4


@pytest.mark.parametrize("name", [name for name in bundled_recipes() if name.startswith("modebench")])
def test_a_bundled_recipe_is_valid_once_it_has_its_data(place, name):
    for split in ("train", "eval"):
        place.rows(f"sums/{split}.jsonl", [SUM | {"problem": f"{split} {n}"} for n in range(4)])
    outcome = place.main("check", name, "--dataset_name", "sums", "--json")
    assert (outcome.status, json.loads(outcome.out)["warnings"]) == (0, [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GRAPH | {"answer": "123"}, "row 2: ModeBench refuses it"),
        (GRAPH | {"answer": "{"}, "row 2: ModeBench refuses it"),
        (GRAPH | {"modebench_task": "chess"}, "row 2: ModeBench refuses it"),
        (SUM | {"modebench_task": "graph_coloring"}, "row 2: ModeBench refuses it"),
    ],
)
def test_check_names_a_row_that_the_checker_cannot_use(place, row, message):
    place.rows("train.jsonl", [GRAPH, row, GRAPH])
    outcome = place.run("check", "reward_funcs: [modebench]")
    assert outcome.status == 2
    assert message in outcome.err


def test_a_row_gets_the_prompt_of_its_own_level(place):
    place.rows("train.jsonl", [SUM | {"modebench_level": 2}] * 4)
    task = api.Task(id="", level=2, domain="countdown", problem=SUM["problem"], answer=json.loads(SUM["answer"]))
    system = api.make_prompt(task)[0]["content"]
    assert system != api.make_prompt(replace(task, level=1))[0]["content"]
    model = save_tiny_model(Path("model"), max_position_embeddings=1024, num_hidden_layers=1)
    assert system[-30:] in place.run("check", f"reward_funcs: [modebench]\nmodel_name_or_path: {model}").out


def test_rows_that_would_go_to_the_accuracy_grader_bring_a_warning(place):
    place.rows("train.jsonl", [SUM] * 4)
    assert "reward_funcs: [modebench]" in place.run("check", "reward_funcs: [accuracy]").err
