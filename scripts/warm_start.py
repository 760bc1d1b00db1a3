"""A short supervised start for a task with many answers, to be shared by all methods in a comparison.

python scripts/warm_start.py RECIPE --output_dir runs/warm [--max_steps N --learning_rate R --key value ...]

A built-in task teaches every valid answer. ModeBench's tasks teach only their form, from blind guesses.
"""

import json
import random
import sys
from importlib import import_module
from itertools import cycle, islice

import torch
from blind_guessing import WELL_FORMED
from tqdm import trange
from transformers import AutoModelForCausalLM

from maxent_grpo.checks.preflight import prepare
from maxent_grpo.checks.settings import resolve
from maxent_grpo.policies.base import Prompt
from maxent_grpo.policies.causal import CausalPolicy
from maxent_grpo.recipe.reading import load_recipe
from maxent_grpo.tasks import TASKS
from maxent_grpo.tasks.puzzles import Row

PROMPTS_PER_STEP = 8
GUESSES_PER_PROMPT = 12


def lessons(row: Row, dataset_name: str, rng: random.Random) -> list[str]:
    if task := row.get("modebench_task"):
        guesses = WELL_FORMED[task](json.loads(row["answer"]))
        return [f"{guess}}}" for guess in rng.sample(guesses, GUESSES_PER_PROMPT)]
    return [f" {answer}" for answer in import_module(TASKS[dataset_name.removeprefix("task:")]).valid_answers(row)]


def main(recipe: str, *overrides: str) -> None:
    """Raise the likelihood of all lessons of the training prompts alike."""
    settings = resolve(load_recipe(recipe, list(overrides)))
    plan, config = prepare("train", settings), settings.config
    tokenizer, rng = plan.files.tokenizer, random.Random(config.seed)
    model = AutoModelForCausalLM.from_pretrained(settings.model_name, dtype=torch.float32)
    policy = CausalPolicy(temperature=1.0, vocab_size=None, lockstep=None, float32_head=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.learning_rate, weight_decay=0.0, fused=True)
    rows = cycle(plan.data.train or [])
    for _ in (bar := trange(config.max_steps, desc="warm start")):
        batch = [(row, lessons(row, str(settings.data.dataset_name), rng)) for row in islice(rows, PROMPTS_PER_STEP)]
        prompts = [Prompt(tuple(tokenizer.encode(row["prompt"]))) for row, texts in batch for _ in texts]
        answers = [(*tokenizer.encode(text), tokenizer.eos_token_id) for _, texts in batch for text in texts]
        shares = torch.tensor([1 / len(texts) / PROMPTS_PER_STEP for _, texts in batch for _ in texts])
        with torch.autocast("cpu", enabled=bool(config.bf16)):
            loss = -shares @ policy.score(model, prompts, answers, max(map(len, answers))).logps.sum(dim=1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.2f}")
    model.save_pretrained(settings.folder)
    tokenizer.save_pretrained(settings.folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
