"""Train one step with stock TRL and with ours on the stand-in device, and print what was counted as JSON.

python -m tests.accelerator.count [PROMPTS [MOST_TOKENS]]
"""

from tests.accelerator import standin_device as device  # isort: skip

import json
import sys
import tempfile
from unittest.mock import patch

import torch
import transformers
import trl

from maxent_grpo import GRPOConfig, GRPOTrainer
from maxent_grpo.trl_adapter import fast_path
from tests.architectures import plain_varlen, tiny
from tests.support import logged, make_trainer, sampled

transformers.PreTrainedModel.set_use_kernels = lambda *args, **kwargs: None
torch.accelerator.current_accelerator = lambda *args, **kwargs: None


def varlen(query, key, *rest):
    device.shapes[device.state["phase"]]["varlen", len(query), len(key)] += 1
    with patch.dict(device.state, phase="inside the kernel"):
        return plain_varlen(query, key, *rest)


def in_phase(phase, function):
    def wrapped(*args, **kwargs):
        with patch.dict(device.state, phase=phase):
            return function(*args, **kwargs)

    return wrapped


def count(prompts, most_tokens, **kind):
    model = tiny("llama").bfloat16()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: device.state.update(layer=1))
        layer.register_forward_hook(lambda *_: device.state.update(layer=0))
    options = {"use_cpu": False, "dataloader_pin_memory": False, "max_completion_length": most_tokens}
    options |= {"num_generations": 8, "per_device_train_batch_size": 8, "gradient_accumulation_steps": prompts}
    with tempfile.TemporaryDirectory() as folder, device.Mode():
        trainer = make_trainer(folder, model, sampled(prompts), temperature=1.5, **options, **kind)
        trainer._generate_single_turn = in_phase("decoding", trainer._generate_single_turn)
        trainer.compute_loss = in_phase("scoring", trainer.compute_loss)
        for table in (device.counts, device.shapes, device.sites):
            table.clear()
        with patch.object(fast_path, "_overridden", lambda *_: []):  # The two wrappers above only watch.
            trainer.train()
    tokens, layers, counts = logged(trainer, "completions/max_length")[0], len(model.model.layers), device.counts

    def waits(phase):
        return sum(counts[phase, kind, inside] for kind in ("sync", "upload") for inside in (False, True))

    return {
        "syncs and uploads a token": waits("decoding") / tokens,
        "operations outside the layers a token": counts["decoding", "op", False] / tokens,
        "batch sizes": len({shape[0] for shape in device.shapes["decoding"]}),
        "attention calls a layer in scoring": device.shapes["scoring"].total() / layers,
        "variable-length": all(shape[0] == "varlen" for shape in device.shapes["scoring"]),
        "syncs and uploads in scoring": waits("scoring"),
        "tokens": tokens,
    }


if __name__ == "__main__":
    sizes = [*map(int, sys.argv[1:]), *(4, 96)[len(sys.argv) - 1 :]]
    fast_path.VARLEN_KERNELS[device.DEV.type] = varlen
    stock = count(*sizes, trainer_class=trl.GRPOTrainer, config_class=trl.GRPOConfig)
    ours = count(*sizes, trainer_class=GRPOTrainer, config_class=GRPOConfig, fast_path="always")
    print(json.dumps({"trl": stock, "ours": ours}))
