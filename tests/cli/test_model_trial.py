"""`check` refuses what `train` refuses, where the model's config is enough to tell."""

import pytest

from tests.support import VOCAB, save_tiny_model


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        (
            "objective: maxent_entropy\nmaxent_alpha: 1\n"
            "use_transformers_continuous_batching: true\nmodel_name_or_path: other",
            "columns that its tokenizer lacks",
        ),
        ("use_peft: true\nbeta: 0.1\nsync_ref_model: true", "sync_ref_model needs a second whole model"),
        ("use_peft: true\nlora_target_modules: nothing", "nothing"),
        ("use_peft: true\nlora_target_modules: [q_proj, lm_head]", "lm_head"),
        ("beta: 0.1\nmaxent_reference_ema_enabled: true\nreference_model_name_or_path: other", "has no match for"),
        ("router_aux_loss_coef: 0.1", "router_aux_loss_coef"),
        ("fast_path: always\nneftune_noise_alpha: 5", "fast_path: always cannot be exact"),
        ("policy_type: masked_diffusion\nmask_token_id: 9999", "mask token"),
    ],
)
def test_both_commands_refuse(place, lines, named):
    save_tiny_model("other", hidden_size=8, vocab_size=VOCAB + 16)
    for command in ("check", "train"):
        outcome = place.run(command, lines)
        assert (outcome.status, named in outcome.err) == (2, True), (command, outcome.err)
