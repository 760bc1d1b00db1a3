"""`maxent-grpo export`, checked in plain transformers."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import adapted, perturbed, save_tiny_model

TOKENS = torch.tensor([[5, 20, 7, 31, 9, 12]])


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def check_merged(adapter, base, dtype=torch.float32):
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=dtype).float()
    untrained = logits(plain)
    expected = logits(PeftModel.from_pretrained(plain, adapter))
    assert (expected - untrained).abs().max() > 0.01
    assert not list(Path("out").glob("adapter*"))
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("out")), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("source", "dtype"), [("run", "float32"), ("run/checkpoint-1", "bfloat16")])
def test_a_merged_adapter_gives_the_adapters_logits(place, source, dtype):
    place.write("paid.py", "def paid(completion_ids, **_):\n    return [sum(ids) / 9 for ids in completion_ids]")
    lines = f"use_peft: true\nreward_funcs: [paid.py:paid]\nsave_steps: 1\noutput_dir: run\ndtype: {dtype}"
    assert place.run("train", f"{lines}\nchat_template: '{{{{ messages[0].content }}}}!'").status == 0
    outcome = place.main("export", source, "--output_dir", "out")
    assert outcome.status == 0, outcome.err
    check_merged(source, place.model, getattr(torch, dtype))
    assert AutoTokenizer.from_pretrained("out").chat_template.endswith("!")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("lora", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ["lm_head", "q_proj"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"use_dora": True}, True),
    ],
)
def test_tied_embeddings_are_merged_apart(place, lora, stays_tied):
    base = save_tiny_model("base", tie_word_embeddings=True)
    perturbed(adapted(AutoModelForCausalLM.from_pretrained(base), **lora), 0.05).save_pretrained(
        "run", save_embedding_layers=False
    )
    assert place.main("export", "run", "--output_dir", "out").status == 0
    check_merged("run", base)
    assert AutoModelForCausalLM.from_pretrained("out").config.tie_word_embeddings is stays_tied


def test_a_whole_model_is_copied_without_the_runs_files(place):
    place.run("train", "output_dir: run")
    assert place.main("export", "run", "--output_dir", "out").status == 0
    assert Path("out/model.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()
    assert not [path for path in Path("out").iterdir() if path.suffix in (".yaml", ".jsonl", ".bin") or path.is_dir()]
    assert place.main("export", "run", "--output_dir", "half", "--dtype", "bfloat16").status == 0
    assert AutoModelForCausalLM.from_pretrained("half", dtype="auto").dtype == torch.bfloat16

    for target in ("out", "run"):
        refused = place.main("export", "run", "--output_dir", target)
        assert (refused.status, "is not empty" in refused.err) == (2, True)
    Path("run/model.safetensors").unlink()
    assert "run/checkpoint-2" in place.main("export", "run", "--output_dir", "new").err
