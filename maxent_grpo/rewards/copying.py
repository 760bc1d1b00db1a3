"""Tell an answer that only repeats the question, such as 37 × 43, from one that works it out."""

import re
from functools import lru_cache

from maxent_grpo.rewards.equivalence import EQUALS, same_answer, written_form
from maxent_grpo.rewards.prose import expressions_in

_SPOKEN = {"times": "*", "x": "*", "multiplied by": "*", "divided by": "/", "plus": "+", "minus": "-"}
_SPOKEN_OPERATOR = re.compile(rf"(?<=\d) ({'|'.join(_SPOKEN)}) (?=\d)")
_CHAT_MARKUP = re.compile(r"<[^<>\s]{3,}>|</?s>|\[/?[A-Za-z]{4,}\]")
_PARTS = re.compile(
    EQUALS.pattern
    + r"|, |[;?]|: |\\q?quad|\\text\{[^{}]*\}|\band\b|^\(?\w[.)] |\\(?:begin|end)\{(?:align|equation)\*?\}|&"
)


def copies_question(question: str, gold: str, answer: str) -> bool:
    """Whether an answer that equals the gold is written like an expression of the question, and not like the gold."""
    if answer == gold:
        return False
    gold_forms = {written_form(gold), written_form(EQUALS.split(gold)[-1])}
    for written in dict.fromkeys([answer, EQUALS.split(answer)[-1]]):
        form = written_form(written)
        if form in gold_forms:
            return False
        if any(same_answer(expression, written) for expression in _expressions(question).get(form, [])):
            return True
    return False


@lru_cache(maxsize=256)
def _expressions(question: str) -> dict[tuple[str, ...], list[str]]:
    """The question's whole expressions, and the sides of its equations, by their form."""
    by_form: dict[tuple[str, ...], list[str]] = {}
    question = _CHAT_MARKUP.sub("\n", question)
    for whole in expressions_in(_SPOKEN_OPERATOR.sub(lambda word: _SPOKEN[word[1]], question)):
        for expression in dict.fromkeys([whole, *_PARTS.split(whole)]):
            by_form.setdefault(written_form(expression), []).append(expression)
    return by_form
