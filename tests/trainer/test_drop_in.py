"""A TRL user's code keeps working."""

import inspect

import pytest
import torch
import transformers
import trl
from datasets import Dataset

from maxent_grpo import GRPOTrainer, build_custom_grpo_trainer, wrap_trl_trainer
from maxent_grpo.errors import RunError, UserError
from tests import plain_loop
from tests.support import (
    SCRIPT,
    encode,
    letters_reward,
    logged,
    make_trainer,
    recording,
    relative_error,
    sampled,
    save_tiny_model,
    scripted,
    tiny_model,
    tiny_tokenizer,
    update,
)


def test_the_factories_are_idempotent_and_keep_the_signature():
    assert GRPOTrainer.__name__ == "CustomGRPOTrainer"
    assert build_custom_grpo_trainer(GRPOTrainer) is wrap_trl_trainer(GRPOTrainer) is GRPOTrainer
    wrapped = wrap_trl_trainer(trl.GRPOTrainer)
    assert wrap_trl_trainer(wrapped) is wrapped
    assert inspect.signature(GRPOTrainer.__init__) == inspect.signature(trl.GRPOTrainer.__init__)


@pytest.mark.parametrize("as_parent", [True, False])
@pytest.mark.parametrize("options", [{}, {"objective": "maxent_listwise", "seed_grpo_enabled": True}])
def test_a_subclass_keeps_its_overrides(tmp_path, options, as_parent):
    class Mine(trl.GRPOTrainer if as_parent else GRPOTrainer):
        def __init__(self, *args, factor=3.0, **kwargs):
            self.factor = factor
            super().__init__(*args, **kwargs)

        def _calculate_rewards(self, *args, **kwargs):
            return -super()._calculate_rewards(*args, **kwargs)

        def compute_loss(self, *args, **kwargs):
            return self.factor * super().compute_loss(*args, **kwargs)

    negated = {prompt: [(text, r and -r) for text, r in rows] for prompt, rows in SCRIPT.items()}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}
    trainer = make_trainer(
        tmp_path, None, scripted() | {"factor": 2.0}, build_custom_grpo_trainer(Mine), **options, **sizes
    )
    assert relative_error(update(trainer), 2 * plain_loop.gradient(tiny_model(), options, negated)) < 1e-4


def test_a_subclass_may_change_the_advantages(tmp_path):
    class Doubled(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"advantages": 2 * batch["advantages"]}

    trainer = make_trainer(tmp_path, trainer_class=build_custom_grpo_trainer(Doubled))
    assert relative_error(update(trainer), 2 * plain_loop.gradient(tiny_model(), {})) < 1e-4


def test_a_subclass_that_bypasses_the_objective_is_told(tmp_path):
    class Own(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model.lm_head.weight.sum()

    with pytest.raises(UserError, match="compute_loss must call super"):
        make_trainer(tmp_path, trainer_class=build_custom_grpo_trainer(Own)).train()


def test_no_config_is_needed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    trainer = GRPOTrainer(save_tiny_model("tiny"), **sampled())
    assert (trainer.args.objective, trainer.args.output_dir, trainer.ref_model) == ("grpo", "tiny-GRPO", None)


def test_rewards_of_every_signature_are_computed_once(tmp_path):
    plain, seen = recording()

    async def slow(completions, level, trainer_state, log_metric, **kwargs):
        log_metric("mine", 7.0)
        return [float(value) for value in level]

    def parts(completions, **kwargs):
        return [{"answer": 1.0, "faithful": 0.5} for _ in completions]

    judge = transformers.LlamaForSequenceClassification(tiny_model(num_labels=1).config)
    judge.config._name_or_path = "judge"
    data = {
        "train_dataset": Dataset.from_dict({"prompt": ["a", "b", "c", "d"], "level": [1, 2, 3, 6]}),
        "reward_funcs": [plain, slow, parts, judge],
        "reward_processing_classes": [None, None, None, tiny_tokenizer()],
    }
    options = {"objective": "maxent_listwise", "seed_grpo_enabled": True, "rich_log_completions": True}
    trainer = make_trainer(tmp_path, data=data, reward_part_weights={"answer": 0.7, "faithful": 0.3}, **options)
    trainer.train()
    event = trainer.state.log_history[0]
    assert len(seen) == 16
    assert [event[key] for key in ("mine", "rewards/slow/mean", "rewards/parts/faithful/mean")] == [7, 3, 0.5]
    assert event["rewards/parts/mean"] == pytest.approx(0.85)
    assert event["rewards/judge/std"] > 0


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (lambda n: 1.0, "float"),
        (lambda n: ["1"] * n, "text"),
        (lambda n: [1.0], "16"),
        (lambda n: 1 / 0, "ZeroDivision"),
    ],
)
def test_a_faulty_reward_is_named_with_its_cause(tmp_path, output, cause):
    def faulty(prompts, **kwargs):
        return output(len(prompts))

    with pytest.raises((UserError, RunError), match=f"faulty.*{cause}"):
        make_trainer(tmp_path, data=scripted() | {"reward_funcs": faulty}).train()


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_non_finite_reward_counts_as_none(tmp_path, value):
    script = {prompt: [(text, value if r is None else r) for text, r in rows] for prompt, rows in SCRIPT.items()}
    trainer = make_trainer(tmp_path, data=scripted(script))
    assert relative_error(update(trainer), plain_loop.gradient(tiny_model(), {})) < 1e-4
    assert logged(trainer, "rewards/non_finite_count") == [1]


@pytest.mark.parametrize("fast_path", ["always", "never"])
def test_tokens_that_a_tool_wrote_get_no_loss(tmp_path, fast_path):
    data = scripted()
    replay = data["rollout_func"]

    def with_tool_output(prompts, trainer):
        output = replay(prompts, trainer)
        return output | {
            "env_mask": [[int(place != 1) for place in range(len(ids))] for ids in output["completion_ids"]]
        }

    def without_second_token(model, prompt, completion, **options):
        kept = [place for place in range(len(completion)) if place != 1]
        return [values[kept] for values in plain_loop.causal_scores(model, prompt, completion, **options)]

    options = {"objective": "maxent_entropy", "maxent_alpha": 1.0}
    trainer = make_trainer(tmp_path, data=data | {"rollout_func": with_tool_output}, fast_path=fast_path, **options)
    expected = plain_loop.gradient(tiny_model(), options, score=without_second_token)
    assert relative_error(update(trainer), expected) < 1e-4


def test_conversations_streams_and_callbacks(tmp_path):
    class Watch(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(logs.get("beta"))

    def reward(completions, **kwargs):
        return letters_reward([messages[0]["content"] for messages in completions])

    seen, rows = [], [{"prompt": [{"role": "user", "content": f"say {n}"}]} for n in range(8)]
    data = {"train_dataset": Dataset.from_list(rows).to_iterable_dataset(), "reward_funcs": reward}
    data |= {"processing_class": tiny_tokenizer(chat=True), "callbacks": [Watch()]}
    assert update(make_trainer(tmp_path, data=data, beta=0.25, max_steps=2)).norm() > 0
    assert seen == [0.25, 0.25, None]


def test_the_saved_model_loads_in_plain_transformers(tmp_path):
    trainer = make_trainer(tmp_path, data=sampled(), objective="maxent_listwise", learning_rate=0.01)
    trainer.train()
    trainer.save_model()
    ids = torch.tensor([encode("hello")])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(ids).logits, trainer.model(ids).logits)
    assert "Listwise MaxEnt" in (tmp_path / "README.md").read_text()
    assert b"maxent_grpo" not in (tmp_path / "training_args.bin").read_bytes()
