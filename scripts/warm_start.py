"""A short supervised start for a built-in task with many answers, to be shared by all methods in a comparison.

python scripts/warm_start.py RECIPE --output_dir runs/warm [--max_steps N --learning_rate R --key value ...]
"""

import sys
from importlib import import_module
from itertools import cycle, islice

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM

from maxent_grpo.checks.preflight import prepare
from maxent_grpo.checks.settings import resolve
from maxent_grpo.policies.base import Prompt
from maxent_grpo.policies.causal import CausalPolicy
from maxent_grpo.recipe.reading import load_recipe
from maxent_grpo.tasks import TASKS

PROMPTS_PER_STEP = 8


def main(recipe: str, *overrides: str) -> None:
    """Raise the likelihood of every valid answer of the training prompts alike."""
    settings = resolve(load_recipe(recipe, list(overrides)))
    plan, config = prepare("train", settings), settings.config
    task = import_module(TASKS[str(settings.data.dataset_name).removeprefix("task:")])
    tokenizer = plan.files.tokenizer
    model = AutoModelForCausalLM.from_pretrained(settings.model_name, dtype=torch.float32)
    policy = CausalPolicy(temperature=1.0, vocab_size=None, lockstep=None, float32_head=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.learning_rate, weight_decay=0.0, fused=True)
    rows = cycle(plan.data.train or [])
    for _ in (bar := trange(config.max_steps, desc="warm start")):
        pairs = [(row, answer) for row in islice(rows, PROMPTS_PER_STEP) for answer in task.valid_answers(row)]
        prompts = [Prompt(tuple(tokenizer.encode(row["prompt"]))) for row, _ in pairs]
        answers = [(*tokenizer.encode(f" {answer}"), tokenizer.eos_token_id) for _, answer in pairs]
        shares = torch.tensor([1 / row["num_valid_answers"] / PROMPTS_PER_STEP for row, _ in pairs])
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
