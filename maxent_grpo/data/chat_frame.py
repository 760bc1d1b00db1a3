"""Text that already has the chat template around it, and its tokens: those that the conversation would have had."""

import re
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from maxent_grpo.rewards.answers import REASONING_OPENS

_CONTENT = "QUESTION-7f3a"
_MARKUP = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class ChatFrame:
    """What a tokenizer's chat template writes around a user's turn. Without a template, no text is rendered."""

    def __init__(self, tokenizer: Any, chat_template_kwargs: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._bos: str = tokenizer.bos_token or ""
        self._head = self._tail = ""
        if tokenizer.chat_template or chat_template_kwargs.get("chat_template"):
            turns = [{"role": "user", "content": _CONTENT}]
            try:
                text = tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=True, **chat_template_kwargs
                )
            except (
                TemplateError,
                TypeError,
                ValueError,
            ):  # It wants other turns, such as a system turn.
                return
            self._head, _, self._tail = text.partition(_CONTENT)

    def is_rendered(self, prompt: Any) -> bool:
        """Whether the prompt is text in which the template has ended a user's turn and opened the assistant's."""
        closing = REASONING_OPENS.split(self._tail)[0].strip()
        if not isinstance(prompt, str) or not closing or closing not in prompt:
            return False
        # Plain words, such as "Answer:", may be there by chance, so the start of the user's turn must be there too.
        opening = self._head.removeprefix(self._bos).strip().rpartition("\n")[2]
        return bool(_MARKUP.search(closing) or (opening and opening in prompt))

    def without_added_bos(self, text: str) -> str:
        """The text without its BOS, if the tokenizer puts one before any text."""
        is_doubled = self._bos and text.startswith(self._bos) and self._tokenizer.bos_token_id in self._added[0]
        return text.removeprefix(self._bos) if is_doubled else text

    def encode(self, text: str, is_prefilled: bool) -> list[int] | None:
        """The tokens of a prompt that the tokenizer may get wrong by adding its own; None for any other."""
        if self.is_rendered(text):
            has_bos = self._head.startswith(self._bos)
            return self._bare(self._bos + text.removeprefix(self._bos) if has_bos else text)
        bare_text = self.without_added_bos(text)
        if bare_text == text and not is_prefilled:
            return None
        before, after = self._added
        return before + self._bare(bare_text) + ([] if is_prefilled else after)

    @cached_property
    def _added(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        bare, whole = self._bare("a"), self._tokenizer(text="a")["input_ids"]
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
        return whole[:start], whole[start + len(bare) :]

    def _bare(self, text: str) -> list[int]:
        return self._tokenizer(text=text, add_special_tokens=False, verbose=False)["input_ids"]
