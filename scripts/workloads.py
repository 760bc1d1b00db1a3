"""Training steps whose token counts are the same for stock TRL and for maxent-grpo, and a clock for them."""

import random
import resource
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback

GROUP = 8
WARM_UP_TOKENS = 3


@dataclass(frozen=True)
class Workload:
    """A step's prompts, and its completions, which are spread evenly from `shortest` to `completion_tokens`."""

    prompts: int
    prompt_tokens: int
    completion_tokens: int
    shortest: int | None = None
    half_tied: bool = False
    lora: bool = False
    groups_per_pass: int = 1

    def lengths(self) -> list[int]:
        """Each group has the same lengths, so the tied groups are no cheaper or dearer than the others."""
        shortest = self.shortest or self.completion_tokens
        return [shortest + (self.completion_tokens - shortest) * n // (GROUP - 1) for n in range(GROUP)] * self.prompts

    def rewards(self) -> list[float]:
        return [0.0 if self.half_tied and row // GROUP % 2 else float(row % 2) for row in range(self.prompts * GROUP)]

    def dataset(self, tokenizer: Any, steps: int) -> Dataset:
        """Random words. The prompts share no start, so nothing is gained from one prompt to another."""
        texts = (tokenizer.decode([token]) for token in range(300, min(3000, len(tokenizer))))
        words, rng = [text for text in texts if text[0] == " " and text[1:].isalpha()], random.Random(0)
        prompts = ["".join(rng.choices(words, k=self.prompt_tokens)) for _ in range(self.prompts * steps)]
        return Dataset.from_dict({"prompt": prompts})


@contextmanager
def trainer_for(
    library: Any, model: Any, tokenizer: Any, workload: Workload, options: dict[str, Any], **arguments: Any
) -> Iterator[Any]:
    """`library` is trl or maxent_grpo. LoRA is what `use_peft: true` gives, unless `arguments` has another."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")
        defaults = {
            "num_generations": GROUP,
            "per_device_train_batch_size": GROUP * workload.groups_per_pass,
            "gradient_accumulation_steps": workload.prompts // workload.groups_per_pass,
            "max_completion_length": workload.completion_tokens,
            "use_cpu": not torch.accelerator.is_available(),
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        config = library.GRPOConfig(output_dir=folder, **defaults | options)
        default_arguments = {
            "reward_funcs": lambda **_: workload.rewards(),
            "train_dataset": workload.dataset(tokenizer, config.max_steps),
            "peft_config": trl.get_peft_config(trl.ModelConfig(use_peft=workload.lora)),
        }
        trainer = library.GRPOTrainer(model, args=config, processing_class=tokenizer, **default_arguments | arguments)
        trainer.remove_callback(PrinterCallback)
        yield trainer


def replaying(workload: Workload, tokenizer: Any, *, warms_up: bool = False) -> Any:
    """A `rollout_func` that gives random words of `word_tokenizer`'s and then an answer, the same ones each time."""

    def roll_out(prompts: list[str], trainer: Any) -> dict[str, Any]:
        rng, lengths = torch.Generator().manual_seed(0), workload.lengths()
        if warms_up and not trainer.state.global_step:
            lengths = [WARM_UP_TOKENS] * len(lengths)
        rows = [torch.randint(3, len(tokenizer), (length - 2,), generator=rng) for length in lengths]
        completions = [[*row.tolist(), 2, tokenizer.eos_token_id] for row in rows]
        return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}

    return roll_out


def timed_steps(
    library: Any, model: Any, tokenizer: Any, workload: Workload, steps: int, options: dict[str, Any], **arguments: Any
) -> dict[str, float]:
    """The median seconds of each phase of `steps` steps, and GB of memory. A step of short completions goes first."""
    marks: dict[str, list[tuple[float, float]]] = defaultdict(list)
    peaks: list[float] = []

    def mark(name: str) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        marks[name].append((time.perf_counter(), time.process_time()))

    def reward(**kwargs: Any) -> list[float]:
        mark("sampled")
        return workload.rewards()

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            mark("begun")

        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            mark("trained")

        def on_step_end(self, *_: Any, **__: Any) -> None:
            mark("ended")
            peaks.append(peak_memory())

    lengths = torch.tensor(workload.lengths())
    _end_rows_at(model, lambda: lengths if peaks else lengths.clamp(max=WARM_UP_TOKENS), tokenizer.eos_token_id)
    arguments |= {"reward_funcs": reward, "callbacks": [Clock()]}
    with trainer_for(library, model, tokenizer, workload, options | {"max_steps": steps + 1}, **arguments) as trainer:
        trainer.train()

    def seconds(start: str, end: str, clock: int = 0) -> float:
        return median(b[clock] - a[clock] for a, b in zip(marks[start][1:], marks[end][1:], strict=True))

    return {
        "sample s": seconds("begun", "sampled"),
        "train s": seconds("sampled", "trained"),
        "step s": seconds("begun", "ended"),
        "CPU s": seconds("begun", "ended", clock=1),
        "peak GB": peaks[-1],
        "2nd half +GB": peaks[-1] - peaks[len(peaks) // 2],
    }


def _end_rows_at(model: Any, lengths: Any, end_token: int) -> None:
    """Make `generate` end row i with its `lengths()[i]`-th token, and no sooner."""
    stock = model._get_logits_processor

    def processors(*args: Any, input_ids_seq_length: int, device: Any, **kwargs: Any) -> Any:
        ends = (lengths() + input_ids_seq_length - 1).to(device)

        def force_end(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            scores[:, end_token] = torch.where(ends <= input_ids.size(1), 1e4, -torch.inf)
            return scores

        chain = stock(*args, input_ids_seq_length=input_ids_seq_length, device=device, **kwargs)
        chain.insert(0, force_end)
        return chain

    model._get_logits_processor = processors


def peak_memory() -> float:
    if torch.accelerator.is_available():
        return torch.accelerator.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def word_tokenizer(size: int) -> Any:
    """A tokenizer that needs no download: padding, the end of a sequence, a boxed answer, and made-up words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = str.maketrans("0123456789", "abcdefghij")
    words = ["<pad>", "<eos>", " \\boxed{1}", *(f" {number}".translate(letters) for number in range(size - 3))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(" ", "merged_with_next"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
