"""The objectives written out one row at a time, with nothing from the package: what the trainer is checked against."""

import copy
import itertools
import math
import re
from dataclasses import dataclass

import torch

from tests.support import MAX_LENGTH, SCRIPT, VOCAB, encode


def causal_scores(model, prompt, completion, temperature=1.0, columns=None):
    """Each token's log-probability and entropy, from an unpadded forward pass."""
    logits = model(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return from_logits(logits, completion, temperature, columns)


def from_logits(logits, completion, temperature=1.0, columns=None):
    log_probs = (logits[:, :columns].double() / temperature).log_softmax(-1)
    return log_probs[range(len(completion)), completion], -(log_probs.exp() * log_probs).sum(-1)


@dataclass
class Row:
    reward: float | None
    answer: str | None
    logp: torch.Tensor
    entropy: torch.Tensor
    old: torch.Tensor
    old_entropy: float
    ref: torch.Tensor
    advantage: object = 0.0

    @property
    def live(self):
        return self.reward is not None and len(self.logp) > 0


def script_groups(model, script=SCRIPT, old=None, ref=None, score=causal_scores, **score_options):
    groups = []
    for prompt, rows in script.items():
        groups.append([])
        for text, reward in rows:
            ids = encode(prompt), encode(text)
            logp, entropy = score(model, *ids, **score_options)
            old_logp, old_entropy = (value.detach() for value in score(old or model, *ids, **score_options))
            ref_logp = score(ref or old or model, *ids, **score_options)[0].detach()
            answer = re.search(r"boxed{(\w+)}|<answer>(\w+)<", text)
            answer = answer and (answer[1] or answer[2])
            groups[-1].append(Row(reward, answer, logp, entropy, old_logp, old_entropy.mean().item(), ref_logp))
    return groups


def mean(values):
    return sum(values) / len(values)


def std(values, correction):
    return math.sqrt(sum((value - mean(values)) ** 2 for value in values) / (len(values) - correction))


def softmax(values):
    exps = [math.exp(value - max(values)) for value in values]
    return [value / sum(exps) for value in exps]


def limited(difference, limit):
    return difference + (difference.clamp(-limit, limit) - difference).detach()


def seed_scale(group, options):
    if not options.get("seed_grpo_enabled"):
        return 1.0
    rows = [row for row in group if row.live]
    per_token = options.get("seed_grpo_length_normalize_logprobs", True)
    clusters = {}
    masses = softmax([(row.old.mean() if per_token else row.old.sum()).item() for row in rows])
    for place, (row, mass) in enumerate(zip(rows, masses, strict=True)):
        clusters[row.answer or place] = clusters.get(row.answer or place, 0) + mass
    strength = options.get("seed_grpo_alpha", 0.0417)
    if options.get("seed_grpo_alpha_normalize_by_max_entropy", True):
        strength /= math.log(len(group))
    return 1 / (1 - strength * sum(mass * math.log(mass) for mass in clusters.values() if mass))


def set_advantages(groups, options):
    scored = [[row for row in group if row.reward is not None] for group in groups]
    rewards = [[row.reward for row in rows] for rows in scored]
    if coef := options.get("policy_entropy_bonus_coef"):
        sigma = std([reward for values in rewards for reward in values], 0) or 1
        for rows, values in zip(scored, rewards, strict=True):
            entropies = [row.old_entropy for row in rows]
            for place, entropy in enumerate(entropies):
                values[place] += coef * sigma * (entropy - mean(entropies)) / max(std(entropies, 0), 1e-6)
    if options.get("advantage_estimator") == "rarity":
        for rows, values in zip(scored, rewards, strict=True):
            correct = [(place, row.answer) for place, row in enumerate(rows) if row.reward >= 1]
            for place, answer in correct:
                values[place] *= 1 - options["rarity_share"] * (1 - 1 / [other for _, other in correct].count(answer))
    everything = [reward for values in rewards for reward in values]
    for group, rows, values in zip(groups, scored, rewards, strict=True):
        spread = {"group": std(values, 1) + 1e-4, "batch": std(everything, 1) + 1e-4, "none": 1}
        advantages = [(value - mean(values)) / spread[options.get("scale_rewards", "group")] for value in values]
        if options.get("advantage_estimator", "rarity") != "rarity":
            advantages = estimate(options, values, [len(row.logp) for row in rows])
        for row, advantage in zip(rows, advantages, strict=True):
            row.advantage = advantage * seed_scale(group, options)


def estimate(options, rewards, lengths):
    size, centred = len(rewards), [reward - mean(rewards) for reward in rewards]
    if options["advantage_estimator"] == "maxrl":
        return [value / (mean(rewards) + 1e-6) for value in centred]
    if options["advantage_estimator"] == "xdr":
        w = softmax([a * n / (MAX_LENGTH * options["xdr_tau"]) for a, n in zip(centred, lengths, strict=True)])
        return [size * weight * a for weight, a in zip(w, centred, strict=True)]
    if options["advantage_estimator"] == "max_at_k":
        others = (rewards[:row] + rewards[row + 1 :] for row in range(size))
        subsets = [itertools.combinations(rest, options["pass_at_k_train"] - 1) for rest in others]
        return [mean([max(r, *rest) - max(rest) for rest in each]) for r, each in zip(rewards, subsets, strict=True)]
    k, c = options["pass_at_k_train"], sum(reward >= 1 for reward in rewards)
    passes = 1 - math.comb(size - c, k) / math.comb(size, k)
    if not (sigma := math.sqrt(passes * (1 - passes))):
        return [0.0] * size
    failure = 1 - passes - math.comb(size - c - 1, k - 1) / math.comb(size - 1, k - 1)
    return [(1 - passes if reward >= 1 else failure) / sigma for reward in rewards]


def token_kl(row, options):
    limit = options.get("log_delta_clip", 5.0)
    difference = limited(row.ref - row.logp, limit)
    kl = difference.exp() - difference - 1
    return kl * limited(row.logp - row.old, limit).exp() if options.get("use_bias_correction_kl", True) else kl


def mean_kl(groups, options):
    return torch.cat([token_kl(row, options) for group in groups for row in group]).mean().item()


def stable_loss(groups, options):
    """The rows' advantages must be set."""
    rows, loss_type = [row for group in groups for row in group], options.get("loss_type", "dapo")
    low = options.get("epsilon", 0.2)
    losses = []
    for row in rows:
        log_ratio = limited(row.logp - row.old, options.get("log_delta_clip", 5.0))
        if options.get("importance_sampling_level") == "sequence":
            log_ratio = log_ratio.mean().expand(len(row.logp))
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - low, 1 + options.get("epsilon_high", low))
        policy = -torch.minimum(ratio * row.advantage, clipped * row.advantage)
        losses.append(policy + options.get("beta", 0.0) * token_kl(row, options))
    if loss_type == "grpo":
        loss = mean([values.mean() for values in losses])
    elif loss_type == "dr_grpo" and options.get("dr_grpo_denominator_mode") != "active_tokens":
        loss = torch.cat(losses).sum() / (len(rows) * MAX_LENGTH)
    else:
        loss = torch.cat(losses).mean()
    live = [row.entropy for row in rows if row.live]
    entropy = torch.cat(live).mean() if loss_type == "dapo" else mean([values.mean() for values in live])
    return loss - options.get("maxent_alpha", 0.0) * entropy / math.log(VOCAB)


def listwise_weights(rows, options):
    epsilon, tau = options.get("maxent_q_epsilon", 1e-6), options.get("maxent_tau", 0.5)
    q = softmax([row.reward / options.get("maxent_q_temperature", 1.0) for row in rows])
    q = [value * (1 - epsilon * len(rows)) + epsilon for value in q]
    rho = [
        (row.ref.mean() if options.get("maxent_length_normalize_ref", True) else row.ref.sum()).item() for row in rows
    ]
    return softmax([(math.log(a) + options.get("beta", 0.0) * b) / tau for a, b in zip(q, rho, strict=True)])


def active_rows(groups, options):
    skip = options.get("maxent_listwise_skip_zero_variance_groups")
    for group in groups:
        rows = [row for row in group if row.live]
        if len(rows) >= 2 and not (skip and len({row.reward for row in rows}) == 1):
            yield group, rows


def listwise_loss(groups, options):
    total = torch.mean if options.get("maxent_length_normalize_policy") else torch.sum
    losses = []
    for group, rows in active_rows(groups, options):
        w = listwise_weights(rows, options)
        log_p = torch.stack([total(row.logp) for row in rows]).log_softmax(0)
        loss = -sum(weight * value for weight, value in zip(w, log_p, strict=True))
        for row, weight in zip(rows, w, strict=True):
            if options.get("maxent_use_clip_objective"):
                ratio = limited(total(row.logp) - total(row.old), options.get("log_delta_clip", 5.0)).exp()
                advantage = weight - options.get("maxent_clip_adv_baseline", 1 / len(rows))
                width = options.get("maxent_clip_range", 0.2)
                term = torch.minimum(ratio * advantage, ratio.clamp(1 - width, 1 + width) * advantage)
                loss = loss - options.get("maxent_clip_objective_coef", 1.0) * term
        losses.append(loss * seed_scale(group, options))
    return mean(losses)


def loss(groups, options):
    if options.get("objective") == "maxent_listwise":
        return listwise_loss(groups, options)
    set_advantages(groups, options)
    return stable_loss(groups, options)


def gradient_of(value, model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, parameters, materialize_grads=True)])


def gradient(model, options, script=SCRIPT, **scoring):
    groups = script_groups(model, script, temperature=options.get("temperature", 1.0), **scoring)
    return gradient_of(loss(groups, options), model)


def stepped(model, gradient, rate):
    """A copy of the model after one step of SGD."""
    model = copy.deepcopy(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.no_grad():
        for parameter, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
            parameter -= rate * part.view_as(parameter)
    return model
