import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from maxent_grpo import core
from maxent_grpo.core.groups import Groups
from maxent_grpo.core.shaping import span_advantages

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
reward_lists = st.lists(st.one_of(st.floats(0, 1e6), st.just(math.nan)), min_size=2, max_size=9)


def group(rewards, lengths=None, answers=None):
    rewards = torch.tensor([rewards], dtype=torch.float64)
    size = rewards.size(1)
    answers = torch.tensor([answers or [*range(size)]])
    return Groups(rewards, torch.tensor([lengths or [1] * size]), rewards >= 1, answers, answers, rewards)


ESTIMATORS = {
    "group": lambda groups: core.grpo_advantages(groups.rewards, scale="group"),
    "none": lambda groups: core.grpo_advantages(groups.rewards, scale="none"),
    "xdr": lambda groups: core.xdr_advantages(groups.rewards, groups.lengths, tau=0.05, max_length=4),
    "xdr at 0": lambda groups: core.xdr_advantages(groups.rewards, groups.lengths, tau=0, max_length=4),
    "maxrl": lambda groups: core.maxrl_advantages(groups.rewards),
    "pass at k": lambda groups: core.pass_at_k_advantages(groups.rewards, groups.successes, k=2),
    "max at k": lambda groups: core.max_at_k_advantages(groups.rewards, k=3),
}


@pytest.mark.parametrize("name", ESTIMATORS)
@seeded
@given(reward_lists)
def test_advantages_are_finite_and_an_unscored_row_takes_no_part(name, rewards):
    result = ESTIMATORS[name](group(rewards))[0]
    scored = [place for place, reward in enumerate(rewards) if not math.isnan(reward)]
    assert result.isfinite().all()
    assert result.count_nonzero() == result[scored].count_nonzero()
    if scored:
        torch.testing.assert_close(result[scored], ESTIMATORS[name](group([rewards[place] for place in scored]))[0])


@pytest.mark.parametrize("name", ESTIMATORS)
@seeded
@given(st.floats(0, 1e12), st.integers(2, 17))
def test_a_tied_group_gets_exactly_zero(name, reward, size):
    assert not ESTIMATORS[name](group([reward] * size)).any()


def test_xdr_between_its_two_limits():
    groups = group([1, 1, 0, 0], lengths=[4, 2, 4, 4])
    assert core.xdr_advantages(groups.rewards, groups.lengths, tau=0, max_length=4).tolist() == [[2, 0, 0, 0]]
    assert core.xdr_advantages(groups.rewards, groups.lengths, tau=1e9, max_length=4)[0].tolist() == pytest.approx(
        [0.5, 0.5, -0.5, -0.5]
    )


@pytest.mark.parametrize(("hits", "k"), [(1, 1), (1, 3), (2, 2), (3, 3)])
def test_pass_at_k_is_the_mean_over_the_subsets_that_hold_the_row(hits, k):
    subsets = list(itertools.combinations(range(6), k))
    passes = torch.tensor([float(min(subset) < hits) for subset in subsets])
    standard = (passes - passes.mean()) / passes.std(correction=0)
    expected = [standard[[row in subset for subset in subsets]].mean().item() for row in range(6)]
    groups = group([1] * hits + [0] * (6 - hits))
    result = core.pass_at_k_advantages(groups.rewards, groups.successes, k=k)
    assert result[0].tolist() == pytest.approx(expected, abs=1e-6)


@seeded
@given(st.lists(st.sampled_from([-2.0, 0.0, 0.25, 0.3, 7.0]), min_size=2, max_size=7), st.integers(2, 7))
def test_max_at_k_is_the_mean_gain_over_the_subsets_that_hold_the_row(rewards, k):
    expected = []
    for row, reward in enumerate(rewards):
        others = itertools.combinations(rewards[:row] + rewards[row + 1 :], min(k, len(rewards)) - 1)
        gains = [max(reward, *rest) - max(rest) for rest in others]
        expected.append(sum(gains) / len(gains))
    assert core.max_at_k_advantages(group(rewards).rewards, k=k)[0].tolist() == pytest.approx(expected)


def test_a_flat_batch_is_refused():
    with pytest.raises(ValueError, match="groups, G"):
        core.grpo_advantages(torch.ones(8))
    with pytest.raises(ValueError, match="groups, G"):
        core.rarity_advantages(torch.ones(2, 4), torch.ones(2, 4, dtype=torch.bool), torch.arange(4))


def test_spans_sum_the_standardised_scores_to_the_end():
    # The scores have mean 2 and deviation 2.
    first, second = span_advantages([[0, 4, 4], [0]])
    assert (first, second) == (pytest.approx([1, 2, 1]), pytest.approx([-1]))


def test_rows_with_one_correct_answer_divide_its_reward():
    groups = group([1, 1, 1, 1.5, 0, 0], answers=[0, 0, 0, 3, 4, 4])
    for share, divided in (1, [1 / 3] * 3 + [1.5, 0, 0]), (0.6, [0.6] * 3 + [1.5, 0, 0]):
        result = core.rarity_advantages(groups.rewards, groups.successes, groups.answers, share=share)
        assert result[0].tolist() == pytest.approx([reward - sum(divided) / 6 for reward in divided])


# A bandit whose arms are wordings: two of the first valid answer, one each of two more, and a wrong one.
ANSWER_OF_ARM, VALID, SIZE = torch.tensor([0, 0, 1, 2, 3]), 3, 4
DRAWS = torch.tensor(list(itertools.product(range(len(ANSWER_OF_ARM)), repeat=SIZE)))


def answer_probabilities(logits):
    return torch.zeros(4, dtype=torch.float64).index_add(0, ANSWER_OF_ARM, logits.softmax(0))[:VALID]


def expected_update(share):
    """The exact expectation, over every possible group, of Σ advantage·∇log p."""
    answers = ANSWER_OF_ARM[DRAWS]
    weights = core.rarity_advantages((answers < VALID).double(), answers < VALID, answers, share=share)

    def update(logits):
        logps = logits.log_softmax(0)[DRAWS]
        return torch.autograd.grad((logps.sum(1, keepdim=True).exp().detach() * weights * logps).sum(), logits)[0]

    return update


def start():
    return torch.tensor([1.5, 1.0, 0.0, -1.0, 1.0], dtype=torch.float64, requires_grad=True)


def test_rarity_follows_the_gradient_of_the_harmonic_sum_of_distinct_at_k():
    logits = start()
    objective = sum((1 - (1 - answer_probabilities(logits)) ** k).sum() / k for k in range(1, SIZE))
    torch.testing.assert_close(expected_update(1.0)(logits), torch.autograd.grad(objective, logits)[0])


def test_rarity_settles_on_uniform_answers_where_dr_grpo_does_not():
    def settled(share):
        logits, update = start(), expected_update(share)
        for _ in range(500):
            logits.data += 0.5 * update(logits)
        return answer_probabilities(logits).tolist()

    assert settled(1.0) == pytest.approx([1 / 3] * 3, abs=0.005)
    assert settled(0.0)[0] > 0.9
