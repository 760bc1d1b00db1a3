"""What the text around a box makes of it: one of a list, a part of an expression, a hedge or a denial."""

import re

from maxent_grpo.rewards.boxes import Span
from maxent_grpo.rewards.equivalence import restates
from maxent_grpo.rewards.prose import ALTERNATIVE, CORRECTION, DENIAL, first_sentence, last_announcement, plain_value

_REACH = 80  # characters
_DELIMITER = r"(?:\\(?:text|q?quad|[()\[\],; ])|[\s${}*])"
_LISTED = re.compile(r"(?:[,;/]?|[^.]*\band)(?: ?\\?[a-z]+[_ ]*\d* ?=)?", re.IGNORECASE)
_DENIED_BEFORE = re.compile(rf"(?:{DENIAL}|\bnegative|\\neq?|\\not ?=|≠){_DELIMITER}*\Z", re.IGNORECASE)
_DENIED_AFTER = re.compile(
    rf"{_DELIMITER}*(?:,? ?(?:which|but that) )?(?:is|was|would be) "
    r"(?:wrong|incorrect|not (?:right|correct|the answer))"
)
_RIVAL_BEFORE = re.compile(
    rf"(?:\b(?:is|be|either)|:|\A) ?([^\s=]+?),? or (?:else |maybe |perhaps |possibly )?{_DELIMITER}*\Z", re.IGNORECASE
)
_RIVAL_AFTER = re.compile(
    rf"{_DELIMITER}*+(?P<unit>\\?%|(?:[a-z]++ ?){{0,2}}?)(?P<pause>[\s,.(}}$]*+)"
    rf"(?:{ALTERNATIVE.pattern}|(?:no|wait|actually)\b(?=[^.]{{0,24}}(?: is|'s)))"
    r"(?:[ ,]+(?:else|maybe|perhaps|possibly|actually|wait|it's|it|is|could|might|may|be|the answer)\b)*+[ ,:}]+",
    re.IGNORECASE,
)
_EXPRESSION_ENDS = re.compile(r"(?<!\\)\$|\\[()\[\]\\]|\\approx|[=\n&,;:]|(?<![\\a-zA-Z])[a-zA-Z]{2,}|\.(?!\d)|\*\*")
_OPERATOR = r"\\(?:times|cdot|div|pm|sqrt|sin|cos|tan|log|ln|pi)(?![a-z])"
# A dash with a space after it is a minus sign only in mathematics: after a word or a line break it is punctuation.
_OPERATOR_BEFORE = re.compile(
    rf"(?:(?:[+/^]|{_OPERATOR}|(?:[\d=$)}}]|\\[(\[]) ?[-−*]) ?[({{]?"
    r"|frac(?:\{.*\})?\{|sqrt\[\d\]\{|[-−](?:\\\$)?|\d)\Z"
)
_OPERATOR_AFTER = re.compile(
    rf" ?(?:[-−+*/] ?(?:[\d(]|\\(?!text)|[a-z](?![a-z ]))|\^\{{?(?:[-\d]|[a-z]\b)|{_OPERATOR}|\\d?frac)"
    r"|[\dxyzikn](?![a-z])|!(?:\$|\\[)\]])"
)


def listed(text: str, spans: list[Span]) -> list[Span]:
    """The last span, and those that "or", "and" or a comma join to it. A correction between two parts them."""
    first = len(spans) - 1
    while first:
        gap = " ".join(re.sub(_DELIMITER, " ", text[spans[first - 1].end : spans[first].start]).split())
        if len(gap) > _REACH or CORRECTION.search(gap) or not (_LISTED.fullmatch(gap) or _is_hedge(gap)):
            break
        first -= 1
    return spans[first:]


def asserted(text: str, spans: list[Span]) -> str | None:
    """What the last of the spans put forward. A hedge comes back as a list, which equals none of its entries."""
    spans = [span for span in spans if not _is_denied(text, span)]
    if not spans:
        return None
    spans = listed(text, spans)
    answers = [_whole_expression(text, span) for span in spans]
    after = _RIVAL_AFTER.match(text, spans[-1].end, spans[-1].end + _REACH)
    own = answers[-1] + (rf" \text{{ {after['unit']}}}" if after and after["unit"] else "")
    if after and (rival := plain_value(first_sentence(text[after.end() :]))) and _is_short(rival):
        answers += [] if restates(own, rival, set_off=bool(after["pause"].strip(" $}"))) else [rival]
    if before := _RIVAL_BEFORE.search(text, max(spans[0].start - _REACH, 0), spans[0].start):
        own = answers[0] + ("%" if re.match(r"\$?\\?%", text[spans[0].end :]) else "")
        answers += [] if restates(before[1], own, set_off=True) else [before[1]]
    return ", ".join(dict.fromkeys(answers))


def overruling(after: str, answer: str | None) -> str | None:
    """The value that the text after a box calls the final answer, if it is another; else the box's answer."""
    found = last_announcement(after)
    if found and after[: found.start()].lower().endswith("final "):
        final = plain_value(first_sentence(after[found.end() :]).replace("**", ""))
        if final and re.search(r"\d", final) and not (answer and restates(answer, final, set_off=True)):
            return final
    return answer


def _is_hedge(gap: str) -> bool:
    return bool(ALTERNATIVE.search(gap)) and not re.search(r"\b(?:so|thus|therefore|hence|final)\b", gap, re.IGNORECASE)


def _is_short(rival: str) -> bool:
    """Whether it is a value or one word. Several words are a remark, as in "or so it seems"."""
    return rival != "so" and not re.match(r"[^\W\d]{2,}[ ,]|an? ", rival)


def _is_denied(text: str, span: Span) -> bool:
    before = _DENIED_BEFORE.search(text, max(span.start - _REACH, 0), span.start)
    return bool(before or _DENIED_AFTER.match(text, span.end, span.end + _REACH))


def _whole_expression(text: str, span: Span) -> str:
    before, after = text[max(span.start - _REACH, 0) : span.start], text[span.end : span.end + _REACH]
    left = _EXPRESSION_ENDS.split(before)[-1] if _OPERATOR_BEFORE.search(before) else ""
    if not (left or _OPERATOR_AFTER.match(after)):
        return span.content(text)
    return f"{left}({span.content(text)}){_EXPRESSION_ENDS.split(after)[0]}".strip()
