"""What holds for every kind of policy."""

import copy

import pytest
import torch

from maxent_grpo.policies.embeddings import load_trainable
from maxent_grpo.report.report import write_report
from maxent_grpo.training.batches import LOGPS, loss_mask
from tests import plain_loop
from tests.kinds import KINDS, SeriesModel, diffusion_scores, embedding_scores, masked_model
from tests.resumable import CYCLES, EVERYTHING, assert_resumes_exactly
from tests.support import (
    MASK,
    adapted,
    logged,
    make_trainer,
    recording,
    relative_error,
    sampled,
    scripted,
    tiny_model,
    update,
    weights,
)

OBJECTIVES = [{"beta": 0.5, "temperature": 0.8}, {"objective": "maxent_listwise", "beta": 0.2}]
SCRIPTED = {
    "left padding": (SeriesModel, embedding_scores, {"policy_type": "embeddings", "fast_path": "always"}),
    "right padding": (lambda: SeriesModel("right"), embedding_scores, {"policy_type": "embeddings"}),
    "unpacked": (lambda: SeriesModel("right"), embedding_scores, {"policy_type": "embeddings", "fast_path": "never"}),
    "with LoRA": (
        lambda: SeriesModel(llm=adapted(tiny_model())),
        embedding_scores,
        {"policy_type": "embeddings", "activation_checkpointing": True},
    ),
    "diffusion": (masked_model, diffusion_scores, {"policy_type": "masked_diffusion", "diffusion_batch_size": 7}),
}


@pytest.mark.parametrize("options", OBJECTIVES, ids=["grpo", "listwise"])
@pytest.mark.parametrize("kind", SCRIPTED)
def test_two_steps_match_the_plain_loop(tmp_path, kind, options):
    """In the second step the policy has left the reference, so the KL term has a gradient."""
    build, score, own = SCRIPTED[kind]
    start = build()
    first = plain_loop.gradient(start, options, score=score)
    second = plain_loop.gradient(plain_loop.stepped(start, first, 0.1), options, ref=start, score=score)
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "max_steps": 2, "learning_rate": 0.1}
    trainer = make_trainer(tmp_path, copy.deepcopy(start), **options, **own, **sizes)
    assert relative_error(update(trainer) / 0.1, first + second) < 1e-3
    assert logged(trainer, "kl")[1] > 0


def kind_trainer(folder, kind, **options):
    build, data, own = KINDS[kind]
    return make_trainer(folder, build(), data() | {"eval_dataset": data(3)["train_dataset"]}, **options | own)


@pytest.mark.parametrize("kind", KINDS)
def test_scores_are_those_that_the_tokens_were_sampled_with(tmp_path, kind):
    trainer = kind_trainer(tmp_path, kind, temperature=0.7)
    trainer.model.train()
    batch = trainer._generate_and_score_completions([dict(row) for row in trainer.train_dataset for _ in range(4)])
    scored = trainer._parts.scorer.score(trainer.model, batch, trainer._reporting.recorder.rollout).logps
    mask = loss_mask(batch).bool()
    assert batch[LOGPS][mask].max() < 0
    torch.testing.assert_close(scored[mask], batch[LOGPS][mask], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_resume_is_exact(tmp_path, kind):
    options = EVERYTHING | CYCLES | {"max_steps": 6}
    assert_resumes_exactly(lambda folder: kind_trainer(folder, kind, **options), tmp_path, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_and_the_report(tmp_path, kind):
    options = {"eval_on_start": True, "greedy_eval_enabled": True, "rich_log_completions": True, "learning_rate": 0.1}
    trainer = kind_trainer(tmp_path, kind, **options)
    trainer.train()
    metrics = trainer.evaluate()
    assert metrics["eval_reward"] > 0
    assert {"eval_pass_at_4", "eval_greedy/reward"} <= metrics.keys()
    trainer.args.per_device_eval_batch_size = 1
    assert trainer.evaluate()["eval_reward"] == pytest.approx(metrics["eval_reward"])
    assert "say 1" in write_report([tmp_path]).read_text("utf-8")


def test_an_embedding_fed_policy_saves_all_that_it_trained(tmp_path):
    model, fresh = (SeriesModel(llm=adapted(tiny_model())) for _ in range(2))
    trainer = make_trainer(tmp_path, model, policy_type="embeddings")
    trainer.train()
    trainer.save_model()
    assert not torch.equal(model.encoder.weight, fresh.encoder.weight)
    load_trainable(fresh, tmp_path)
    assert torch.equal(weights(fresh), weights(model))


def test_diffusion_never_samples_the_mask(tmp_path):
    model, (reward, seen) = masked_model(), recording()
    model.get_output_embeddings().bias.data[MASK] = 30
    make_trainer(tmp_path, model, sampled() | {"reward_funcs": reward}, **KINDS["diffusion"][2]).train()
    assert len(seen) == 16
    assert not any(MASK in ids for _, ids in seen)


def test_diffusion_keeps_no_activations_between_its_batches(tmp_path):
    def kept_for_backward(positions):
        script = {"x" * (66 - positions): [("ab" * (positions // 2), 1.0), ("c" * positions, 0.0)]}
        options = {"max_completion_length": positions, "num_generations": 2, "per_device_train_batch_size": 2}
        trainer = make_trainer(tmp_path, masked_model(), scripted(script), policy_type="masked_diffusion", **options)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            trainer.train()
        return sum(sizes)

    one_pass = 8 * 66 * 16
    assert kept_for_backward(64) < kept_for_backward(8) + one_pass


def test_an_embedding_fed_policy_needs_no_prompt_column(tmp_path):
    class Renamed(SeriesModel):
        def pad_and_apply_batch(self, rows):
            return super().pad_and_apply_batch([{"prompt": row["text"]} for row in rows])

    data = sampled() | {"train_dataset": sampled()["train_dataset"].rename_column("prompt", "text")}
    expected = update(make_trainer(tmp_path, SeriesModel(), sampled(), **KINDS["embeddings"][2]))
    assert relative_error(update(make_trainer(tmp_path, Renamed(), data, **KINDS["embeddings"][2])), expected) < 1e-5
