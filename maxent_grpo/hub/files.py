"""What may be published. These are allow-lists: a file that is not named here never leaves the machine."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from maxent_grpo.errors import UserError
from maxent_grpo.runs.reading import read_json, read_options

Files = dict[str, Path | bytes]  # by path in the repository

_WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "trainable.safetensors",  # of an embedding-fed model
)
_TOKENIZER = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "audio_tokenizer_config.json",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tekken.json",
    "*.tiktoken",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)
_TRAINING_STATE = (
    "trainer_state.json",
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
    "entropy_ctrl_state.json",
    "maxent_*.safetensors",
    # Further adapters, such as the reference's.
    "*/adapter_config.json",
    "*/adapter_model.safetensors",
    # DeepSpeed.
    "latest",
    "zero_to_fp32.py",
    "global_step*/*_states.pt",
    # FSDP.
    "optimizer.bin",
    "optimizer_[0-9]*/*",
    "pytorch_model_fsdp*.bin",
    "pytorch_model_fsdp_[0-9]*/*",
)
_STATE_FILE = "maxent_state.json"
_HOLDS_COMPLETIONS = "maxent_rollout"
_SECRET_KEY = re.compile(r"(hub_|hf_|access_|auth_|use_auth_)?token|(.*_)?(api_key|password|secret)", re.IGNORECASE)
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)


def model_files(folder: Path) -> Files:
    """The model or adapter in a folder, with its tokenizer or processor; empty if it holds no weights."""
    candidates = _matching(folder, _WEIGHTS)
    if not candidates:
        return {}
    # A folder that was used before may also hold the weights of an earlier run in another layout.
    weights = max(candidates, key=lambda name: (folder / name).stat().st_mtime_ns)
    shards = sorted(set(read_json(folder / weights).get("weight_map", {}).values())) if ".index." in weights else []
    if missing := [shard for shard in shards if not (folder / shard).is_file()]:
        raise UserError(f"{folder / weights} lists {missing[0]}, which is missing. Save the model again.")
    configs = ("adapter_config.json",) if weights.startswith("adapter") else ("config.json", "generation_config.json")
    names = [weights, *shards, *_matching(folder, configs + _TOKENIZER)]
    return {name: folder / name for name in names + _custom_code(folder, names)}


def checkpoint_files(folder: Path) -> Files:
    """What a resume needs of a checkpoint, less the completions of an unfinished generation batch."""
    names = [name for name in _matching(folder, _TRAINING_STATE) if not name.startswith(_HOLDS_COMPLETIONS)]
    files = model_files(folder) | {name: folder / name for name in names}
    if state := without_secrets(read_json(folder / _STATE_FILE)):
        # A resume takes a checkpoint for damaged if it lacks a file that this one lists.
        state["files"] = {name: size for name, size in state["files"].items() if name in files}
        files[_STATE_FILE] = json.dumps(state, indent=1).encode()
    return files


def description_files(run_dir: Path) -> Files:
    """The model card and the recipe, as they are now."""
    files: Files = {name: (run_dir / name).read_bytes() for name in _matching(run_dir, ("README.md",))}
    if options := read_options(run_dir / "recipe.yaml"):
        files["recipe.yaml"] = yaml.safe_dump(without_secrets(options), sort_keys=False, allow_unicode=True).encode()
    return files


def without_secrets(value: Any) -> Any:
    """Options less the tokens and keys in them, at any depth: `model_init_kwargs` can hold one too."""
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items() if not _SECRET_KEY.fullmatch(str(key))}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return value


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _custom_code(folder: Path, names: list[str]) -> list[str]:
    """The modules that a `trust_remote_code` model names in its configuration, and those that they import."""
    auto_maps = [read_json(folder / name).get("auto_map") for name in names if name.endswith("config.json")]
    pending = re.findall(r"'(\w+)\.\w+'", repr(auto_maps))
    found: list[str] = []
    while pending:
        name = f"{pending.pop()}.py"
        if name not in found and (folder / name).is_file():
            found.append(name)
            pending += _RELATIVE_IMPORT.findall((folder / name).read_text(encoding="utf-8"))
    return found
