"""Evaluation in which each prompt counts exactly once, and which leaves training as it found it."""

import copy
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed
from transformers.trainer_utils import EvalLoopOutput
from trl.models import prepare_deepspeed
from trl.trainer.utils import get_callable_name, is_async_callable, nanstd, start_event_loop_in_daemon

from maxent_grpo.errors import UserError
from maxent_grpo.metrics.evaluation import Entry, evaluation_metrics
from maxent_grpo.swapping import swapped
from maxent_grpo.trainer.reporting import ReportingTrainer
from maxent_grpo.trainer.rollout import Row

_BENCHMARK_COLUMNS = ("benchmark", "benchmark_id", "eval_benchmark_id")
_PER_TOKEN_METRICS = ("entropy", "kl")


@dataclass(frozen=True)
class _Sets:
    """The evaluation sets by name. Not a dict, which `Trainer.evaluate` would take apart."""

    named: dict[str | None, Any]


@dataclass
class _Chunk:
    """Prompts that are sampled together, and what came of them.

    `first` is the number of prompts before them, `local_rows` this rank's share of their repeats.
    """

    set_name: str | None
    prompts: list[dict[str, Any]]
    first: int
    local_rows: list[dict[str, Any]]
    groups: list[list[Row]]
    figures: dict[str, float]


class EvaluationTrainer(ReportingTrainer):
    """Evaluates batches of whole groups through TRL's own prediction step."""

    _eval_rewards: Mapping[str, Any] = {}
    _first_prompt = 0

    def set_eval_rewards(self, reward_funcs: list[Any], weights: list[float] | None = None) -> None:
        """Evaluate with these reward functions, or ids of reward models, in place of those used for training."""
        if weights is not None and len(weights) != len(reward_funcs):
            raise UserError(f"eval_reward_weights has {len(weights)} values for {len(reward_funcs)} reward functions.")
        loaded = [self._load_reward_model(func) if isinstance(func, str) else (func, None) for func in reward_funcs]
        names = [func.split("/")[-1] if isinstance(func, str) else get_callable_name(func) for func in reward_funcs]
        self._eval_rewards = {
            "reward_funcs": [function for function, _ in loaded],
            "reward_processing_classes": [tokenizer for _, tokenizer in loaded],
            "reward_func_names": names,
            "reward_weights": torch.tensor(weights or [1.0] * len(names), dtype=torch.float32),
        }
        if any(is_async_callable(function) for function, _ in loaded):
            self._start_async_loop()

    def _start_async_loop(self) -> None:
        if "async_loop" not in vars(self):
            self.async_loop_thread, self.async_loop, ready = start_event_loop_in_daemon(name="maxent-grpo")
            ready.wait()

    def _load_reward_model(self, name: str) -> tuple[Any, Any]:
        trusted = {"trust_remote_code": self.args.trust_remote_code}
        model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, **trusted)
        tokenizer = AutoTokenizer.from_pretrained(name, **trusted)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        if self.is_deepspeed_enabled:
            return prepare_deepspeed(model, self.accelerator), tokenizer
        return self.accelerator.prepare_model(model, evaluation_mode=True, device_placement=True), tokenizer

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise UserError("There is nothing to evaluate: give an eval_dataset (in a recipe, eval_dataset_name).")
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        sets = _Sets(dict(dataset) if isinstance(dataset, dict) else {None: dataset})
        was_training = self.model.training
        try:
            with (
                _own_random_stream(self.args.seed + self.accelerator.process_index),
                swapped(self, get_eval_dataloader=lambda sets: sets, **self._eval_rewards),
            ):
                return super().evaluate(sets, ignore_keys, metric_key_prefix)
        finally:
            self.model.train(was_training)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        def run(sets: Any) -> Any:
            return super(EvaluationTrainer, self).evaluation_loop(
                sets, *args, metric_key_prefix=metric_key_prefix, **kwargs
            )

        if not isinstance(dataloader, _Sets):
            return run(dataloader)
        only_greedy = self.options.eval_greedy_only_enabled
        sampled, greedy = [], []
        if not only_greedy:
            with self._decoding(self.options.eval_temperature or self.temperature):
                sampled = self._evaluate_chunks(dataloader, run)
        if only_greedy or self.options.greedy_eval_enabled:
            with self._decoding(0.0), swapped(self, num_generations_eval=1):
                greedy = self._evaluate_chunks(dataloader, run)
        entries = _entries(sampled, greedy)
        if files := self._files:
            files.write_evaluation(metric_key_prefix, self.state.global_step, entries)
        figures = self._pooled(sampled or greedy) | evaluation_metrics(entries)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=len(entries))

    def _evaluate_chunks(self, sets: _Sets, run: Any) -> list[_Chunk]:
        chunks = list(self._chunks(sets))
        if not chunks:
            raise UserError("The evaluation set has no rows.")
        waiting, predict = iter(chunks), self.prediction_step

        def predict_chunk(model: Any, *args: Any, **kwargs: Any) -> Any:
            chunk = next(waiting)
            with swapped(self, _first_prompt=chunk.first):
                # Rows of their own, as a data loader gives: tools, environments and rewards may change them.
                loss, _, _ = predict(model, list(map(copy.deepcopy, chunk.local_rows)), *args[1:], **kwargs)
            chunk.groups = [self._rollouts["eval"].group(number) for number in range(len(chunk.prompts))]
            chunk.figures = {name: fmean(values) for name, values in self._metrics["eval"].items() if values}
            chunk.figures["loss"] = self.accelerator.reduce(loss.float(), "mean").item()
            self._metrics["eval"].clear()
            return loss, None, None

        with swapped(self, prediction_step=predict_chunk):
            run([{} for _ in chunks])
        return chunks

    def _chunks(self, sets: _Sets) -> Iterator[_Chunk]:
        """Whole groups, split evenly over the ranks. Repeats of the last prompt fill a gap, and are not counted."""
        size, ranks, rank = self.num_generations_eval, self.accelerator.num_processes, self.accelerator.process_index
        unit = ranks // math.gcd(size, ranks)
        count = max(unit, self.args.per_device_eval_batch_size * ranks // size // unit * unit)
        first = 0
        for name, dataset in sets.named.items():
            rows = list(dataset)
            for start in range(0, len(rows), count):
                prompts = rows[start : start + count]
                repeats = [row for row in prompts + prompts[-1:] * (-len(prompts) % unit) for _ in range(size)]
                share = len(repeats) // ranks
                yield _Chunk(name, prompts, first + start, repeats[rank * share : (rank + 1) * share], [], {})
            first += len(rows)

    def _decoding(self, temperature: float) -> AbstractContextManager[None]:
        """Sample at this temperature, where 0 is greedy. Log-probabilities stay those of training's temperature."""
        if temperature == self.temperature:
            return nullcontext()
        if self.use_vllm:
            return swapped(self.vllm_generation, temperature=temperature, return_sampling_mask=False)
        config = copy.copy(self.generation_config)
        greedy = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": None}
        vars(config).update({"temperature": temperature} if temperature else greedy)
        return swapped(self, generation_config=config)

    def _pooled(self, chunks: list[_Chunk]) -> dict[str, float]:
        """TRL's figures over the whole set. It would give a short last batch the weight of a full one."""
        measured = defaultdict(list)
        for chunk in chunks:
            tokens = max(1, sum(len(row.tokens) for group in chunk.groups for row in group))
            for name, value in chunk.figures.items():
                if not math.isnan(value):
                    measured[name].append((value, tokens if name in _PER_TOKEN_METRICS else len(chunk.prompts)))
            if chunk.set_name is not None:
                measured[f"{chunk.set_name}_loss"].append((chunk.figures["loss"], len(chunk.prompts)))
        figures = {name: _pool(name, pairs) for name, pairs in measured.items()}
        rows = [row for chunk in chunks for group in chunk.groups for row in group]
        figures["reward_std"] = nanstd(torch.tensor([row.reward for row in rows], dtype=torch.float64)).item()
        columns = torch.tensor([row.rewards for row in rows], dtype=torch.float64).T
        for name, column in zip(self.reward_func_names, columns, strict=True):
            figures |= {f"rewards/{name}/mean": column.nanmean().item(), f"rewards/{name}/std": nanstd(column).item()}
        return {"loss": math.nan} | {name: value for name, value in figures.items() if not math.isnan(value)}


def _pool(name: str, pairs: list[tuple[float, int]]) -> float:
    values, weights = zip(*pairs, strict=True)
    words = name.replace("/", "_").split("_")
    if name.startswith("rewards/") or not {"min", "max", "count"} & set(words):
        return fmean(values, weights)
    return min(values) if "min" in words else max(values) if "max" in words else sum(values)


def _entries(sampled: list[_Chunk], greedy: list[_Chunk]) -> list[Entry]:
    """One entry for each prompt, in the order of the data."""
    prompts = [(chunk.set_name, prompt) for chunk in sampled or greedy for prompt in chunk.prompts]
    groups = [group for chunk in sampled for group in chunk.groups] or [[] for _ in prompts]
    best: list[Row | None] = [group[0] for chunk in greedy for group in chunk.groups] or [None for _ in prompts]
    return [
        _entry(index, name, prompt, group, row)
        for index, ((name, prompt), group, row) in enumerate(zip(prompts, groups, best, strict=True))
    ]


def _entry(index: int, set_name: str | None, data: dict[str, Any], group: list[Row], greedy: Row | None) -> Entry:
    names = [set_name, *(data.get(column) for column in _BENCHMARK_COLUMNS)]
    shown = group or ([greedy] if greedy else [])
    rewards = [row.reward for row in shown if not math.isnan(row.reward)]
    valid = data.get("num_valid_answers")
    return {
        "index": index,
        "benchmark": next((str(name) for name in names if name not in (None, "")), None),
        "prompt": shown[0].prompt,
        "samples": len(group),
        "successes": sum(row.success for row in group),
        "distinct": len({row.answer for row in group if row.success}),
        "num_valid_answers": None if valid in (None, "") else int(float(valid)),
        "reward": fmean(rewards) if rewards else None,
        "greedy_success": greedy.success if greedy else None,
        "greedy_reward": greedy.reward if greedy and not math.isnan(greedy.reward) else None,
        "completions": [{"text": row.completion, "reward": row.reward, "success": row.success} for row in shown],
    }


@contextmanager
def _own_random_stream(seed: int) -> Iterator[None]:
    """Start from `seed`, and leave Python's, NumPy's and torch's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    device = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if device else []
    with torch.random.fork_rng(devices, device_type=device.type if device else "cpu"):
        set_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
