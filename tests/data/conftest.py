"""A character-level tokenizer, and `load_data` with everything but the recipe's keys filled in."""

import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from maxent_grpo.data.load import load_data
from maxent_grpo.data.options import DataOptions

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)


@pytest.fixture
def plain_tokenizer():
    """One token for each character, after a BOS that it adds itself."""
    backend = Tokenizer(models.WordLevel({"<s>": 0, "<unk>": 1}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")


@pytest.fixture
def chat_tokenizer(plain_tokenizer):
    plain_tokenizer.chat_template = CHAT_TEMPLATE
    return plain_tokenizer


@pytest.fixture(scope="session")
def load():
    def load(source, **settings):
        """Prompts stay plain text unless a tokenizer is given."""
        arguments = {
            "seed": 0,
            "tokenizer": None,
            "max_prompt_tokens": None,
            "chat_template_kwargs": None,
            "need_answers": True,
            "train": True,
            "prompts_per_batch": 1,
            "rewards": (),
            "eval_rewards": (),
        }
        arguments |= {key: settings.pop(key) for key in arguments if key in settings}
        settings.setdefault("use_chat_template", arguments["tokenizer"] is not None)
        return load_data(DataOptions(dataset_name=source and str(source), **settings), **arguments)

    return load


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def jsonl(write):
    """A file of rows. A text stands for a row with that question."""

    def jsonl(name, *rows):
        full = [{"question": row, "answer": "1"} if isinstance(row, str) else row for row in rows]
        return write(name, "".join(json.dumps(row) + "\n" for row in full))

    return jsonl
