"""The fast path gives what the plain one gives, with less work."""

import math
from collections import Counter

import pytest
import torch
import transformers
import trl
from datasets import Dataset

from maxent_grpo import build_custom_grpo_trainer
from maxent_grpo.errors import UserError
from tests.architectures import tiny
from tests.support import (
    EOS,
    SCRIPT,
    adapted,
    encode,
    logged,
    make_trainer,
    paying,
    recording,
    relative_error,
    sampled,
    scripted,
    tiny_model,
    update,
)

OBJECTIVES = {
    "grpo": {},
    "bonus": {"objective": "grpo_entropy_bonus", "policy_entropy_bonus_coef": 0.5},
    "entropy": {"objective": "maxent_entropy", "maxent_alpha": 2.0, "beta": 0.1},
    "listwise": {"objective": "maxent_listwise", "maxent_use_clip_objective": True, "seed_grpo_enabled": True},
}
SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}


def assert_paths_agree(folder, build, data=None, **options):
    fast, plain = (make_trainer(folder, build(), data, fast_path=path, **options) for path in ("always", "never"))
    assert relative_error(update(fast), update(plain)) < 1e-3
    for key in ("loss", "entropy", "kl"):
        assert logged(fast, key) == pytest.approx(logged(plain, key), abs=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("lora_and_checkpointing", [False, True])
def test_the_same_gradient(tmp_path, kind, objective, lora_and_checkpointing):
    def build():
        return adapted(tiny_model(kind)) if lora_and_checkpointing else tiny_model(kind)

    options = OBJECTIVES[objective] | {"activation_checkpointing": lora_and_checkpointing}
    assert_paths_agree(tmp_path, build, per_device_train_batch_size=8, gradient_accumulation_steps=2, **options)


def test_long_completions_a_shared_start_and_a_head_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("maxent_grpo.policies.head.CHUNK_LOGITS", {"cpu": 2000})
    script = {f"be brief. {p}": [(text * 9 + "ab" * 4, r) for text, r in rows] for p, rows in SCRIPT.items()}
    options = OBJECTIVES["entropy"] | {"max_completion_length": 200, "activation_checkpointing": True}
    assert_paths_agree(tmp_path, lambda: tiny_model(tie_word_embeddings=True), scripted(script), **options)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_scores_kept_from_sampling_give_the_gradient_of_scoring_again(tmp_path, objective):
    reward, seen = recording(lambda completion_ids, **kwargs: [float(ids[0] % 5 == 0) for ids in completion_ids])
    options = OBJECTIVES[objective] | SPLIT | {"temperature": 0.8, "top_k": 20}
    fast = make_trainer(tmp_path, data=sampled() | {"reward_funcs": reward}, fast_path="always", **options)
    actual, script = update(fast), {}
    for prompt, ids in seen:
        script.setdefault(prompt, []).append((ids, float(ids[0] % 5 == 0)))
    plain = make_trainer(tmp_path, data=scripted(script), fast_path="never", **options)
    assert relative_error(actual, update(plain)) < 1e-3
    assert logged(fast, "entropy") == pytest.approx(logged(plain, "entropy"), rel=1e-4)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("lora_and_checkpointing", [False, True])
def test_the_same_gradient_on_smollm2(tmp_path, objective, lora_and_checkpointing):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def build():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return adapted(model) if lora_and_checkpointing else model

    script = {"1+1?": [("2$", 1.0), ("so 3", 0.0)], "what is 7?": [("a$", 0.5), ("bb$", 0.0)]}
    data = scripted(script) | {"processing_class": transformers.AutoTokenizer.from_pretrained(name)}
    options = {
        "num_generations": 2,
        "per_device_train_batch_size": 4,
        "activation_checkpointing": lora_and_checkpointing,
    }
    assert_paths_agree(tmp_path, build, data, **options, **OBJECTIVES[objective])


def completions(folder, kind="llama", data=None, **options):
    reward, seen = recording()
    make_trainer(folder, tiny_model(kind), (data or sampled()) | {"reward_funcs": reward}, **options).train()
    return [tuple(ids) for _, ids in seen]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 1},
        {"top_p": 1e-6, "repetition_penalty": 1.5, "max_completion_length": 50},
        {
            "generation_kwargs": {
                "do_sample": False,
                "no_repeat_ngram_size": 2,
                "min_new_tokens": 4,
                "sequence_bias": [[[EOS], 1.5]],
            }
        },
    ],
    ids=["top_k", "penalty", "generation_kwargs"],
)
def test_greedy_sampling_gives_the_same_tokens(tmp_path, kind, options):
    fast, plain = (completions(tmp_path, kind, fast_path=path, **options) for path in ("always", "never"))
    assert fast == plain


def test_samples_follow_the_models_distribution(tmp_path):
    """A chi-squared test on pairs of tokens, at a temperature, among the top four."""
    model, prompt, count = tiny_model(), encode("say:"), 4000

    def top(ids):
        logits, tokens = model(torch.tensor([ids])).logits[0, -1].detach().topk(4)
        return zip(tokens.tolist(), (logits / 0.4).softmax(0).tolist(), strict=True)

    expected = Counter()
    for first, p in top(prompt):
        for second, q in top([*prompt, first]):
            expected[(first,) if first == EOS else (first, second)] += count * p * q
    data = {"train_dataset": Dataset.from_dict({"prompt": ["say:"] * (count // 4)})}
    options = {"temperature": 0.4, "top_k": 4, "max_completion_length": 2, "per_device_train_batch_size": count}
    observed = Counter(completions(tmp_path, data=data, fast_path="always", **options))
    assert observed.keys() <= expected.keys()
    chi_squared = sum((observed[pair] - value) ** 2 / value for pair, value in expected.items())
    assert chi_squared < len(expected) + 4 * math.sqrt(2 * len(expected))


def test_batch_layout_does_not_change_what_is_sampled(tmp_path):
    assert completions(tmp_path, max_steps=2, learning_rate=0.0) == completions(
        tmp_path, max_steps=2, learning_rate=0.0, **SPLIT
    )


def tokens_fed(trainer):
    """How many tokens went through the model without and with gradients."""
    counts = Counter()

    def count(module, args, output):
        counts[torch.is_grad_enabled()] += args[0].numel()

    trainer.model.get_input_embeddings().register_forward_hook(count)
    trainer.train()
    return counts[False], counts[True]


def test_each_prompt_and_each_distinct_completion_is_scored_once(tmp_path):
    script = {"long prompt": [("abc$", 1.0), ("abc$", 1.0), ("de$", 0.0), ("f$", 0.0)], "tied": [("xy$", 1.0)] * 4}
    trainer = make_trainer(tmp_path, data=scripted(script), per_device_train_batch_size=8)
    assert tokens_fed(trainer) == (len("tiedxy"), len("long promptabcdef"))


def test_tied_groups_get_no_backward_pass(tmp_path):
    assert tokens_fed(make_trainer(tmp_path, data=scripted(paying(1.0))))[1] == 0


@pytest.mark.parametrize("objective", ["bonus", "listwise"])
def test_no_objective_needs_a_further_pass(tmp_path, objective):
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
    plain = tokens_fed(make_trainer(tmp_path, data=sampled(), **options))
    assert tokens_fed(make_trainer(tmp_path, data=sampled(), **options, **OBJECTIVES[objective])) == pytest.approx(
        plain, rel=0.05
    )


class OwnScoring(trl.GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        return super()._get_per_token_logps_and_entropies(*args, **kwargs)


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (lambda: tiny("lfm2"), {}, "recurrent"),
        (lambda: tiny("qwen3-moe"), {}, "auxiliary loss"),
        (lambda: tiny_model("bloom"), {}, "attention|packed"),
        (tiny_model, {"neftune_noise_alpha": 1.0}, "neftune"),
        (tiny_model, {"generation_kwargs": {"num_beams": 2}}, "more than sampling"),
        (tiny_model, {"trainer_class": build_custom_grpo_trainer(OwnScoring)}, "subclass overrides"),
    ],
)
def test_auto_says_once_why_it_cannot_and_always_refuses(tmp_path, caplog, build, options, reason):
    assert update(make_trainer(tmp_path, build(), max_steps=2, learning_rate=0.01, **options)).norm() > 0
    assert caplog.text.count("fast path is off") == 1
    with pytest.raises(UserError, match=reason):
        make_trainer(tmp_path, build(), fast_path="always", **options)


def test_in_bfloat16_a_policy_that_has_not_moved_is_not_clipped(tmp_path):
    options = {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 3e-4, "bf16": True}
    sizes = {"per_device_train_batch_size": 8, "steps_per_generation": 2}
    trainer = make_trainer(tmp_path, tiny_model(hidden_size=64, head_dim=16), sampled(), **options, **sizes)
    trainer.train()
    assert logged(trainer, "clip_ratio/region_mean")[0] == 0
