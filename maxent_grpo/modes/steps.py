"""`mode_key: steps`: the set of numbers that a derivation works out, whatever its wording."""

import re
from fractions import Fraction

from maxent_grpo.rewards.quantities import read_number

_REWRITES = [
    # GSM8K's calculator notes, as in `2+1=<<2+1=3>>3`. Each is itself an equals sign for what follows.
    (re.compile(r"<<[^<>\n]{0,200}>>"), " ="),
    (re.compile(r"\\[dt]frac"), r"\\frac"),
    (re.compile(r"\{,\}|,\\!"), ","),
    (re.compile(r"[−–]"), "-"),
    (re.compile(r"\\(?:boxed|text(?:bf)?|math(?:bf|rm))\s?\{|\\[,;! ]|\\?[$€£¥₹]|\\[()\[\]]|(?<!\d)\*\*|&"), " "),
    (re.compile(r"[^\S\n]+"), " "),
]
_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60}"
_LATEX_FRACTION = r"(?:\d{1,9} ?)?\\frac\{\d{1,60}\}\{\d{1,60}\}"
_NUMBER = rf"{_LATEX_FRACTION}|(?:\d{{1,9}} (?=\d+/))?(?:{_DECIMAL})(?: ?/ ?(?:{_DECIMAL}))?"
_RESULT = re.compile(rf"(?:(?<![=<>!])=|≈|\\approx|\bequals)\s?\s?(-?) ?((?>{_NUMBER}))(?!\d)")
# In `total = 5 apples + 3 apples = 8` and `y = 2x`, the number after the first sign only begins a calculation.
_UNIT = r"(?:[ /]?(?!(?:and|so|then|x)\b)[^\W\d]{1,20}+\}?){0,4}"
_OPERATOR = r"(?:[-+*/×÷·^]|\\(?:times|cdot|div)|x(?=[ \d]))"
_CALCULATION = re.compile(
    rf"[xyz]\b|\(|\\(?:pi|sqrt)|% of \d|[%}}]?{_UNIT} ?{_OPERATOR} ?(?:[-.]?\d|\(|\\frac|[a-z]\b)"
)


def steps_key(text: str) -> str:
    """The numbers that stand alone after an equals sign, in ascending order. The reasoning counts too."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    results = (result for result in _RESULT.finditer(text) if not _CALCULATION.match(text, result.end()))
    numbers = (read_number(result[1] + result[2]) for result in results)
    values = sorted({number.value for number in numbers if number})
    return ", ".join(dict.fromkeys(map(_spell, values))) or "no steps"


def _spell(value: Fraction) -> str:
    # Twelve digits drop a calculator's binary noise, as in 0.30000000000000004.
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"
