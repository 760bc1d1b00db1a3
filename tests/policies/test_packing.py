"""Rows that start alike are scored once, and get the scores and the gradient that they would get alone."""

import random

import pytest
import torch

from maxent_grpo.policies.base import Prompt
from maxent_grpo.policies.causal import CausalPolicy
from maxent_grpo.policies.packing import Packing, Text, packed_sizes
from tests.support import relative_error, tiny_model

POLICY = CausalPolicy(temperature=0.7, vocab_size=None, lockstep=None, float32_head=False)


def test_a_shared_token_stands_once():
    packing = Packing([(9, 8)] * 4, [(1, 2, 3), (1, 4, 5), (1, 2, 6), (1,)])
    assert list(packing.tokens) == [9, 8, 1, 2, 4]
    assert list(packing.positions) == [0, 1, 2, 3, 3]
    assert [[packing.sources[k] for k in row] for row in packing.index] == [[1, 2, 3], [1, 2, 4], [1, 2, 3], [1]]


def test_a_pass_counts_a_prompt_once_unless_its_gathered_copies_weigh_more():
    rows = [(Text("prompt", 100), Text(number % 16, 4)) for number in range(20)]
    assert list(packed_sizes(rows, gathers=False))[14:] == [160, 164, 164, 164, 164, 164]
    assert max(packed_sizes(rows, gathers=True)) == 16 * 104 // 8


def alone(model, prompt, completion):
    logits = model(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / POLICY.temperature)
    return torch.stack([distribution.log_prob(torch.tensor(completion)), distribution.entropy()])


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_of_rows_scores_as_its_rows_do_alone(seed, monkeypatch):
    rng, model = random.Random(seed), tiny_model().eval()
    monkeypatch.setattr("maxent_grpo.policies.packing.BLOCK_TOKENS", rng.choice([3, 8, 128]))
    monkeypatch.setattr("maxent_grpo.policies.head.CHUNK_LOGITS", {"cpu": rng.choice([1, 500, 2**25])})
    prompts, completions = ([tuple(rng.choices([4, 5], k=rng.randint(1, n))) for _ in range(24)] for n in (2, 7))
    texts = [(Text(p, len(p)), Text(c, len(c))) for p, c in zip(prompts, completions, strict=True)]
    assert len(Packing(prompts, completions).tokens) <= max(packed_sizes(texts, gathers=False))

    scores = POLICY.score(model, list(map(Prompt, prompts)), completions, 7)
    actual = torch.cat([torch.stack(scores[:2])[:, row, : len(ids)] for row, ids in enumerate(completions)], dim=1)
    expected = torch.cat([alone(model, *row) for row in zip(prompts, completions, strict=True)], dim=1)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

    weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(seed))
    gradients = [torch.autograd.grad((each * weights).sum(), list(model.parameters())) for each in (actual, expected)]
    assert relative_error(*(torch.cat([part.flatten() for part in each]) for each in gradients)) < 1e-4
