"""Stock TRL and maxent-grpo side by side, with the same options, each in a process of its own under a memory cap.

python scripts/benchmark.py [WORKLOAD...] [--steps 1] [--memory_gb 20] [--methods trl grpo listwise seed entropy bonus]

Prompts are random words of a fixed length, and each row ends at a set length, so both sides see the same token counts.
`overhead` shows the work outside the model: it replays its completions to a model without layers or head.
"""

import argparse
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from workloads import Workload, replaying, timed_steps, word_tokenizer

import maxent_grpo

WORKLOADS = {
    "short": Workload(4, 43, 6),
    "short-lora": Workload(4, 43, 6, lora=True),
    "gsm8k": Workload(2, 94, 64),
    "gsm8k-half-tied": Workload(2, 94, 64, half_tied=True),
    "few-shot": Workload(1, 440, 32),
    "ragged": Workload(2, 94, 512, shortest=32, half_tied=True),
    "long": Workload(1, 16, 512),
    "short-x10": Workload(40, 43, 6),
    # TRL's loader reads the whole step's rows once for each micro-batch, which with 1,024 of them would hide all else.
    "overhead": Workload(1024, 100, 2000, groups_per_pass=16),
}
DEFAULT_WORKLOADS = list(WORKLOADS)[:6]
METHODS: dict[str, dict[str, Any]] = {
    "trl": {},
    "grpo": {},
    "listwise": {"objective": "maxent_listwise", "maxent_use_clip_objective": True},
    "seed": {"seed_grpo_enabled": True},
    "entropy": {"objective": "maxent_entropy", "maxent_alpha": 0.01},
    "bonus": {"objective": "grpo_entropy_bonus", "policy_entropy_bonus_coef": 0.1},
}


def measure(name: str, method: str, args: argparse.Namespace) -> dict[str, float]:
    if args.memory_gb:
        resource.setrlimit(resource.RLIMIT_DATA, (int(args.memory_gb * 1e9),) * 2)
    workload, arguments = WORKLOADS[name], {}
    if name == "overhead":
        tokenizer = word_tokenizer(50_000)
        _skip_heads()
        shape: dict[str, Any] = {
            "num_hidden_layers": 0,
            "hidden_size": 2,
            "num_attention_heads": 1,
            "max_position_embeddings": 4096,
        }
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **shape))
        arguments["rollout_func"] = replaying(workload, tokenizer, warms_up=True)
    else:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    options = {"bf16": False, "activation_checkpointing": False} | METHODS[method]
    library = trl if method == "trl" else maxent_grpo
    return timed_steps(library, model, tokenizer, workload, args.steps, options, **arguments)


def _skip_heads() -> None:
    """On both sides, the two numbers of a hidden state stand for a token's log-probability and entropy."""
    fused = SimpleNamespace(apply=lambda hidden, *_: (*hidden.unbind(dim=1), None, None, None, None))
    patch("trl.trainer.utils._ChunkedLogProbFunction", fused).start()
    patch("maxent_grpo.policies.causal.head_scores", lambda hidden, weight, bias, sources, *_: hidden[sources]).start()
    patch("maxent_grpo.policies.trial._matches_plain_rows", lambda *_, **__: True).start()


def in_own_process(name: str, method: str, args: argparse.Namespace) -> dict[str, float] | None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trl.trainer.grpo_trainer"])  # So the libraries are imported once for all.
    with ProcessPoolExecutor(1, context) as pool:
        done = pool.submit(measure, name, method, args)
        if error := done.exception():
            print(f"{name}, {method} failed: {error!r}", file=sys.stderr)
            return None
        return done.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["trl", "grpo"], help="ratios are to the first"
    )
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after a short one that warms up")
    parser.add_argument("--memory_gb", type=float, default=20, help="cap on each process; 0 for none, as a GPU needs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}")
    has_header = False
    for name in args.workloads:
        first = None
        for place, method in enumerate(args.methods):
            if figures := in_own_process(name, method, args):
                if not has_header:
                    print(f"{'workload':17}{'method':9}" + "".join(f"{key:>13}" for key in [*figures, "speed-up"]))
                first, has_header = figures if place == 0 else first, True
                ratio = f"{first['step s'] / figures['step s']:12.2f}×" if first else ""
                print(f"{name:17}{method:9}" + "".join(f"{v:13.2f}" for v in figures.values()) + ratio, flush=True)


if __name__ == "__main__":
    main()
