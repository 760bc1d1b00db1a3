"""Stop strings on every path, and a model's own generation config, which has no say."""

import functools

import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from maxent_grpo.errors import UserError
from maxent_grpo.policies.string_stop import StringStop
from tests.support import EOS, PAD, adapted, logged, make_trainer, recording, sampled, tiny_model, tiny_tokenizer

LIMIT = 12
# Single characters, so that a random model writes them, and one of two tokens.
STOPS = ["a", "7", "/", "xy"]
MODEL_SETTINGS = {
    "min_p": 0.5,
    "typical_p": 0.2,
    "no_repeat_ngram_size": 1,
    "min_new_tokens": LIMIT,
    "suppress_tokens": list(range(4, 30)),
    "forced_eos_token_id": EOS,
    "num_beams": 4,
    "num_return_sequences": 2,
    "stop_strings": ["b"],
}


def train(folder, model=None, **options):
    reward, seen = recording()
    data = sampled() | {"reward_funcs": reward}
    trainer = make_trainer(folder, model, data, max_completion_length=LIMIT, **options)
    trainer.train()
    return trainer, [ids for _, ids in seen]


@pytest.mark.parametrize("options", [{"fast_path": "always"}, {"fast_path": "never"}, {"objective": "grpo_native"}])
def test_a_completion_ends_with_its_stop_string_and_counts_as_finished(tmp_path, options):
    _, whole = train(tmp_path / "whole", **options)
    stopping = {"generation_kwargs": {"stop_strings": STOPS}, "mask_truncated_completions": True}
    trainer, stopped = train(tmp_path / "stopped", **options, **stopping)

    decode = functools.partial(tiny_tokenizer().decode, skip_special_tokens=True)
    ends = [[end for end in range(1, len(ids) + 1) if decode(ids[:end]).endswith(tuple(STOPS))] for ids in whole]
    assert stopped == [ids[: end[0]] if end else ids for ids, end in zip(whole, ends, strict=True)]
    finished = [bool(end) or ids[-1] in (EOS, PAD) for ids, end in zip(whole, ends, strict=True)]
    assert any(ends) and not all(finished)
    assert logged(trainer, "completions/clipped_ratio") == [pytest.approx(1 - sum(finished) / len(finished))]
    kept = sum(len(ids) for ids, done in zip(stopped, finished, strict=True) if done)
    assert sum(batch["completion_mask"].sum() for batch in trainer._buffered_inputs) == kept
    assert trainer.args.generation_kwargs == {"stop_strings": STOPS}


@pytest.mark.parametrize("stop", ["</answer>", "\n\nQ:", "答案。", " the", "<end>"])
def test_a_stop_string_is_found_however_it_is_split_into_tokens(stop):
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(["so the </answer>\n and\n\nQ: more"] * 3, vocab_size=270, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, extra_special_tokens=["<end>"])
    ids = tokenizer.encode(f"so {stop[:-1]}! and{stop}\n more{stop}")
    length = StringStop(tokenizer, [stop]).length(ids)
    assert stop in tokenizer.decode(ids[:length])
    assert stop not in tokenizer.decode(ids[: length - 1])


@pytest.mark.parametrize("stops", [[""], [5], 5])
def test_a_stop_string_that_is_no_text_is_refused(tmp_path, stops):
    with pytest.raises(UserError, match="stop_strings"):
        make_trainer(tmp_path, generation_kwargs={"stop_strings": stops})


@pytest.mark.parametrize(("fast_path", "wrap"), [("always", None), ("never", None), ("never", adapted)])
def test_the_models_generation_config_does_not_change_what_is_sampled(tmp_path, fast_path, wrap):
    plain, opinionated = (wrap(tiny_model()) if wrap else tiny_model() for _ in range(2))
    vars(opinionated.generation_config).update(MODEL_SETTINGS)
    _, expected = train(tmp_path / "plain", plain, fast_path=fast_path)
    assert train(tmp_path / "opinionated", opinionated, fast_path=fast_path)[1] == expected
    assert vars(opinionated.generation_config).items() >= MODEL_SETTINGS.items()


def test_the_recipe_may_still_ask_for_such_a_setting_and_native_follows_the_model(tmp_path):
    banned = MODEL_SETTINGS["suppress_tokens"]
    model = tiny_model()
    model.generation_config.suppress_tokens = banned
    asked = train(tmp_path / "asked", generation_kwargs={"suppress_tokens": banned})[1]
    native = train(tmp_path / "native", model, objective="grpo_native")[1]
    assert not {token for ids in asked + native for token in ids} & set(banned)
