"""What `check` foresees from the model's config and the recipe."""

import json

import pytest

from maxent_grpo.checks.settings import resolve
from maxent_grpo.errors import UserError
from maxent_grpo.recipe.reading import load_recipe
from tests.architectures import tiny
from tests.support import tiny_tokenizer

EVERYTHING = "on for sampling each prompt once, scoring each prompt once and skipping rows without a gradient"


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("gemma2", ["--use_peft", "true"], EVERYTHING),
        ("lfm2", [], "off for scoring each prompt once, because it has recurrent layers"),
        ("qwen3-moe", [], "off for scoring each prompt once and skipping rows without a gradient, because its router"),
        ("qwen3-moe", ["--router_aux_loss_coef", "0"], EVERYTHING),
        ("llama", ["--generation_kwargs", '{"num_beams": 2}'], "off for sampling each prompt once, because"),
        ("llama", ["--fast_path", "never"], "off, as fast_path asks"),
    ],
)
def test_it_says_what_will_be_shared_without_the_weights(place, name, flags, expected):
    tiny(name).config.save_pretrained("weightless")
    tiny_tokenizer().save_pretrained("weightless")
    outcome = place.main("check", "base.yaml", "--model_name_or_path", "weightless", *flags)
    assert f"Sharing  The fast path is {expected}" in outcome.out


def test_prompts_too_long_for_vllm_are_dropped_and_counted(place):
    place.rows("train.jsonl", [{"question": "1+" * count + "1?", "answer": "1"} for count in range(8)])
    flags = ["--use_vllm", "true", "--vllm_mode", "colocate", "--vllm_max_model_length", "13", "--json"]
    findings = json.loads(place.main("check", "base.yaml", *flags).out)
    assert findings["train_rows"] == 5  # Three tokens are kept for the completion.
    assert any("3" in note and "dropped" in note.lower() for note in findings["notes"])


@pytest.mark.parametrize(
    ("flags", "to_run", "reason"),
    [
        ([], False, None),
        ([], True, "there is no GPU"),
        (["--top_p", "0.9"], False, "top_p or min_p without top_k"),
        (["--top_p", "0.9", "--top_k", "512"], False, None),
        (["--objective", "maxent_entropy", "--maxent_alpha", "0.01"], False, "maxent_mask_invalid_vocab"),
    ],
)
def test_vllm_from_a_bundled_recipe_gives_way_with_a_warning(place, flags, to_run, reason):
    place.write("mine.yaml", "extends: dr-grpo\nuse_cpu: true")
    settings = resolve(load_recipe("mine.yaml", flags), to_run=to_run)
    assert settings.config.use_vllm == (reason is None)
    assert [reason in warning for warning in settings.warnings] == ([True] if reason else [])


def test_without_vllm_the_entropy_recipe_masks_the_vocabulary(place):
    assert resolve(load_recipe("maxent-entropy", ["--use_cpu", "true"])).config.masks_invalid_vocab


def test_vllm_that_the_user_asks_for_does_not_give_way(place):
    with pytest.raises(UserError, match="top_k"):
        resolve(load_recipe("dr-grpo", ["--use_vllm", "true", "--top_p", "0.9"]), to_run=False)
