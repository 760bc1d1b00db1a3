"""From a cell to the prompt that TRL is given, and how long TRL will find it."""

import json
import math
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateError

from maxent_grpo.data.chat_frame import ChatFrame
from maxent_grpo.data.columns import as_text
from maxent_grpo.data.nested import literal
from maxent_grpo.data.options import DataOptions
from maxent_grpo.errors import UserError

Prompt = str | list[dict[str, Any]]

ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']\s*:""")
# How well-known chat templates begin a turn.
_TURN_MARKS = re.compile(r"<\|(?:im_start|start_header_id|user|start)\|>|<start_of_turn>|\[INST\]|<\uff5cUser\uff5c>")
# No tokenizer makes more tokens than bytes, but for a few special ones.
_SPECIAL_TOKENS = 8
# A prompt far over the limit is known to be so from its beginning.
_CHARS_PER_TOKEN = 100


def render(prompt: Prompt, tokenizer: Any, chat_template_kwargs: dict[str, Any] | None = None) -> str:
    """The text that the model continues. Without a tokenizer, a conversation is shown as JSON."""
    if isinstance(prompt, str):
        return prompt
    if tokenizer is None:
        return json.dumps(prompt, ensure_ascii=False, default=str)
    return _render_all([prompt], tokenizer, chat_template_kwargs or {})[0]


def _render_all(conversations: list[Any], tokenizer: Any, kwargs: dict[str, Any]) -> list[str]:
    try:
        return tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=True, **kwargs)
    except (TemplateError, TypeError) as error:
        raise UserError(
            f"chat_template: it cannot render the prompts ({error}). "
            "Check the template, and that it accepts these roles (some refuse a system_prompt)."
        ) from None


def parse_prompt(cell: Any) -> Prompt:
    """Text, or a list of messages, which a CSV cell holds as text.

    Raises:
        ValueError: the cell is neither.
    """
    if isinstance(cell, str):
        if not _MESSAGES_AS_TEXT.match(cell):
            return cell
        cell = literal(cell)
    if not isinstance(cell, list | dict):
        return as_text(cell)
    messages = [cell] if isinstance(cell, dict) else cell
    if not all(isinstance(turn, dict) and isinstance(turn.get("role"), str) and "content" in turn for turn in messages):
        raise ValueError('a prompt must be text or a list of messages like {"role": "user", "content": "..."}')
    return [_message(message) for message in messages] or ""


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """Without the nulls that Arrow adds for other messages' keys: templates test whether a key is there."""
    content = message["content"]
    kept = {key: value for key, value in message.items() if value is not None}
    if (role := message["role"].strip().lower()) in ROLES:
        kept["role"] = role
    return kept | {"content": content if isinstance(content, list) else as_text(content)}


def is_empty(prompt: Prompt) -> bool:
    """Whether the prompt asks nothing. A system turn alone counts only where it is the whole conversation."""
    if isinstance(prompt, str):
        return not prompt.strip()
    turns = [message for message in prompt if message["role"] != "system"] or prompt
    return not any(turn["content"].strip() if isinstance(turn["content"], str) else turn["content"] for turn in turns)


@dataclass(frozen=True)
class PromptMaker:
    """Applies the system prompt, the chat template and the prefill. `tokenizer` is None where none could be had."""

    options: DataOptions
    tokenizer: Any
    chat_template_kwargs: dict[str, Any]
    max_tokens: int | None

    @property
    def chats(self) -> bool:
        """Whether prompts become conversations."""
        return self.options.use_chat_template and (self.tokenizer is None or bool(self.tokenizer.chat_template))

    def make(self, prompts: list[Prompt], prefills: list[str] | None) -> list[Any]:
        """Conversations, or text if there is no chat template or the assistant's turn is already opened."""
        if not self.chats:
            texts = [self._without_added_bos(self._plain(prompt)) for prompt in prompts]
            return list(map(self._continued, texts, prefills)) if prefills else texts
        conversations = [self._conversation(prompt) for prompt in prompts]
        if not prefills or self.tokenizer is None:
            return conversations
        texts = _render_all(conversations, self.tokenizer, self.chat_template_kwargs)
        return [
            self._without_added_bos(str(prompt) if self.is_rendered(prompt) else text) + prefill
            for prompt, text, prefill in zip(prompts, texts, prefills, strict=True)
        ]

    def is_rendered(self, prompt: Prompt) -> bool:
        """Whether it is text that already has this tokenizer's chat template around it."""
        return self.tokenizer is not None and isinstance(prompt, str) and self._frame.is_rendered(prompt)

    def caution(self, prompt: Prompt, is_kept_as_text: bool) -> str | None:
        """What to say of prompts that hold a chat template's marks."""
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        if self.is_rendered(text) and is_kept_as_text and text is prompt:
            return (
                "already have the chat template around them, so they are used as they are, with one BOS and without "
                "system_prompt. Rewards then get text, not messages. Plain questions are the safer form"
            )
        if self.chats and isinstance(text, str) and ((mark := _TURN_MARKS.search(text)) or self.is_rendered(text)):
            return (
                f"already have a chat template around them{f' ({mark[0]})' if mark else ''}, and are wrapped a second "
                "time. Give plain questions, or set use_chat_template: false"
            )
        return None

    def alike(self, prompts: list[Any]) -> list[Any]:
        """Results of `make` for several sets, as text if any is text: TRL takes one kind of prompt in a batch."""
        if not any(isinstance(prompt, str) for prompt in prompts) or not self.chats:
            return prompts
        # Each set has had its own system prompt by now.
        maker = replace(self, options=replace(self.options, system_prompt=None))
        return [maker.make([prompt], [""])[0] if isinstance(prompt, list) else prompt for prompt in prompts]

    def fit(self, prompts: list[Any]) -> list[bool]:
        """Which of the results of `make` are within `max_tokens`, counted as TRL will tokenize them."""
        fits = [True] * len(prompts)
        if self.tokenizer is None:
            return fits
        plain = isinstance(prompts[0], str)
        texts = dict(enumerate(prompts)) if plain else self._render_doubtful(prompts)
        if (limit := self.max_tokens) is None:
            return fits
        beginning = limit * _CHARS_PER_TOKEN
        for shortest, cut in ((limit - _SPECIAL_TOKENS, beginning), (beginning, None)):
            if doubtful := [row for row, text in texts.items() if fits[row] and len(text.encode()) > shortest]:
                batch = [texts[row][:cut] for row in doubtful]
                encoded = self.tokenizer(text=batch, add_special_tokens=plain, verbose=False)["input_ids"]
                for row, ids in zip(doubtful, encoded, strict=True):
                    fits[row] = len(ids) <= limit
        return fits

    def _render_doubtful(self, conversations: list[Any]) -> dict[int, str]:
        """The text of those that may be too long. Rendering a million short ones would take minutes."""
        frame_bytes = cache(self._frame_bytes)
        room = (self.max_tokens or math.inf) - _SPECIAL_TOKENS

        def is_short(messages: list[dict[str, Any]]) -> bool:
            if any(len(message) > 2 or not isinstance(message["content"], str) for message in messages):
                return False
            frame = frame_bytes(tuple(message["role"] for message in messages))
            return frame + sum(len(message["content"].encode()) for message in messages) <= room

        doubtful = {row: messages for row, messages in enumerate(conversations) if not is_short(messages)}
        texts = _render_all(list(doubtful.values()), self.tokenizer, self.chat_template_kwargs) if doubtful else []
        return dict(zip(doubtful, texts, strict=True))

    def _frame_bytes(self, roles: tuple[str, ...]) -> float:
        """What the chat template adds to turns with these roles: infinite if it repeats or escapes their content."""
        probes = [[{"role": role, "content": content} for role in roles] for content in ("x", 'x"x')]
        short, long = (len(text.encode()) for text in _render_all(probes, self.tokenizer, self.chat_template_kwargs))
        return short if long - short <= 2 * len(roles) else math.inf

    def _plain(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            system = None if self.is_rendered(prompt) else self.options.system_prompt
            return f"{system}\n\n{prompt}" if system else prompt
        if not self.options.use_chat_template:
            raise UserError("use_chat_template: the prompts are conversations, which need it. Set it to true.")
        raise UserError(
            "chat_template: the prompts are conversations, but the tokenizer has no chat template. "
            "Set chat_template, choose an instruction-tuned model, or give the prompts as plain text."
        )

    def _conversation(self, prompt: Prompt) -> list[dict[str, Any]]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.options.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.options.system_prompt}, *messages]
        return messages

    @cached_property
    def _frame(self) -> ChatFrame:
        return ChatFrame(self.tokenizer, self.chat_template_kwargs)

    def _without_added_bos(self, text: str) -> str:
        """So that the text has one BOS even if it is tokenized as any other, as stock TRL does."""
        return text if self.tokenizer is None else self._frame.without_added_bos(text)

    def _continued(self, text: str, prefill: str) -> str:
        """Plain text has no turns, so a line break parts prompt and prefill unless white space already does."""
        parted = not prefill or text[-1:].isspace() or prefill[0].isspace() or self.is_rendered(text)
        return text + prefill if parted else f"{text}\n{prefill}"
