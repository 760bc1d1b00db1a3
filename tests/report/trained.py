"""Run folders that the real trainer writes, for a policy whose right answers the test dictates."""

import html
import json
import re
from collections import Counter

from datasets import Dataset

from maxent_grpo.report.report import write_report
from tests.support import encode, make_trainer, tiny_model

SAMPLES = 8


def right(completions, **_):
    return [float(text.startswith("ok")) for text in completions]


def constant(completions, **_):
    return [0.5] * len(completions)


def prompts(name, count, copies=1):
    return Dataset.from_dict({"prompt": [f"{name} {number}" for number in range(count) for _ in range(copies)]})


def solving(successes):
    """A policy that gets `successes(name, number, step)` of the samples of an evaluation prompt right."""

    def policy(name, number, step, place):
        return "ok" if place < (1 if name == "train" else successes(name, number, step)) else "no"

    return policy


def learning(name, number, step):
    """1 or 2 of 8 before training, and 5 or 6 after."""
    return 1 + number % 2 + 4 * (step > 0)


def dictated(folder, policy, eval_dataset, rewards=(right,), callbacks=(), **options):
    """A trainer whose model says `policy(name, number, step, place in the group)` to the prompt "name number"."""

    def rollout(prompts, trainer):
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        seen, texts = Counter(), []
        for prompt in prompts:
            name, number = prompt.split()
            texts.append(policy(name, int(number), trainer.state.global_step, seen[prompt] % size))
            seen[prompt] += 1
        completions = [encode(f"{text}$") for text in texts]
        return {"prompt_ids": [encode(text) for text in prompts], "completion_ids": completions, "logprobs": None}

    data = {"rollout_func": rollout, "reward_funcs": list(rewards), "callbacks": list(callbacks)}
    data |= {"train_dataset": prompts("train", 4), "eval_dataset": eval_dataset}
    defaults = {"num_generations_eval": SAMPLES, "per_device_eval_batch_size": 1024, "per_device_train_batch_size": 8}
    defaults |= {"eval_on_start": True, "max_steps": 2, "learning_rate": 1e-3}
    return make_trainer(folder, tiny_model(num_hidden_layers=1), data, **defaults | options)


def trained(folder, *args, **options):
    """Train such a trainer, and evaluate it before and after."""
    trainer = dictated(folder, *args, **options)
    trainer.train()
    trainer.evaluate()
    return folder


def figures(folder, *runs, **options):
    """The report of the runs as JSON, written into `folder`."""
    return json.loads(write_report(runs or [folder], folder / "figures.json", **options).read_text())


def row_of(verdict, metric, benchmark=None):
    rows = verdict["benchmarks"][benchmark] if benchmark else verdict["rows"]
    return next(row for row in rows if row["metric"] == metric)


def words(page):
    """The text of a page before its scripts have run."""
    body = page.read_text().partition("<body>")[2].partition("<script")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", body)).split())


def embedded(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text())[1])
