"""Symbolic comparison through math-verify, made exact. Only the worker process imports this."""

import random
import re
from functools import lru_cache
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.logic import And
from math_verify.grader import should_treat_as_complex, sympy_symbolic_eq, unwrap_fcs

from maxent_grpo.rewards.quantities import TRIGONOMETRY, read_number

MAX_EXPONENT = 10**6
_UNKNOWN = ("unknown", 0.0)
# latex2sympy's own unit removal would read 2t as 2, and its lower-casing m/M as 1.
_NORMALISATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_NUMBERS_SIDE_BY_SIDE = re.compile(r"(?<![\w^.])[\d.]+ +\d")
# It adds an integer to a number that follows: right for a mixed number, wrong for 2(3).
_BRACKETED_FACTOR = re.compile(
    r"((?<![\w^.}])[\d.]+(?= ?(?:\(|\\frac\{[^{}]*[^\d{}]))|(?:\d\)|\\frac\{\d+\}\{\d+\})(?= ?(?:[(\d]|\\frac)))"
)
# It reads \sin x \cos x as sin(x cos x).
_FUNCTION = r"\\(?:sin|cos|tan|cot|sec|csc|ln)"
_BARE_ARGUMENT = re.compile(rf"({_FUNCTION}) ?(\d*(?:[a-z]|\\theta|\\alpha)|[\d.]+\^\\circ)(?= ?{_FUNCTION})")
# It drops primes, transposes and dots. A letter so marked becomes a variable of its own; the rest cannot be read.
_PRIMED = re.compile(r"(?<=[a-zA-Z])(?:'+|\^T|\^\{T\})")
_DROPPED = re.compile(r"(?:[)}]|_\w)'|\\ldots")
_SET_BUILDER = re.compile(r"\\\{ ?[a-zA-Z] ?(?:\\in ?\\mathbb ?\{R\} ?)?(?:\\mid|\||:)(.+?)\\\}")
_INEQUALITY = re.compile(r"[<>]|\\(?:[lg]eq?|[lg]eqslant|[lg]t|neq?)(?![a-z])")
_OR, _AND = (
    re.compile(rf",? ?(?:\\text\{{ ?{word} ?\}}|\b{word}\b|\\{sign}\b)")
    for word, sign in (("or", "cup"), ("and", "cap"))
)
_GROUPED_DIGITS = re.compile(r"(?<![\d,.(\[{])[1-9]\d{0,2}(?:,\d{3})+(?![\d,)\]])")
# Inside an expression 2e-1 may be 2e − 1, so it is a number only with a decimal point or as a whole entry.
_E_NOTATION = re.compile(r"(\d+\.\d+|(?<![^(\[{, ])\d+(?=[eE][-+]?\d+ ?[,)\]]))[eE]([-+]?\d+)")


def size(latex: str) -> tuple[str, float]:
    """A kind, and a magnitude that equal answers of that kind share. Variables are held at fixed values."""
    expression = _parse(latex)
    for node in sympy.postorder_traversal(list(expression) if expression.is_Matrix else expression):
        if isinstance(node, sympy.Pow | sympy.exp) and (_magnitude(node.exp) or 0) > MAX_EXPONENT:
            raise OverflowError
    if (region := _region(expression)) is not None:
        expression = region
    if isinstance(expression, sympy.Eq) and all(isinstance(side, sympy.Expr) for side in expression.args):
        # A ratio of two samples does not change when the equation is rearranged or scaled.
        difference = sympy.numer(sympy.together((expression.lhs - expression.rhs).doit()))
        first, second = _magnitude(difference), _magnitude(difference, seed=1)
        return ("equation", first / second) if first and second else _UNKNOWN
    magnitudes = [_magnitude(part) for part in _parts(expression) if part not in (sympy.oo, -sympy.oo)]
    return _UNKNOWN if None in magnitudes else ("value", sum(filter(None, magnitudes), 0.0))


def value(latex: str) -> float | None:
    """The real number that the text stands for, if it has no variable."""
    expression = _parse(latex)
    size(latex)  # raises if it is too large to work out
    return float(expression.doit()) if expression.is_number and expression.is_finite else None


def equal(gold: str, answer: str) -> bool:
    sides = _parse(gold), _parse(answer)
    regions = _region(sides[0]), _region(sides[1])
    if None not in regions and len(sides[0].free_symbols | sides[1].free_symbols) <= 1:
        sides = regions
    if math_verify.verify(*sides, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True):
        return True
    # math-verify compares a lone variable by its name only.
    return any(side.is_Symbol for side in sides) and sympy_symbolic_eq(*sides)


def number_literal(text: str, *_: Any, **__: Any) -> sympy.Number:
    """Stands in for SymPy's parser. Decimals are exact, but for one long enough to be a rounded value."""
    number = read_number(text.strip())
    if number is None:
        raise ValueError(f"{text!r} is not a number.")
    return sympy.Float(text) if number.slack else sympy.Rational(number.value.numerator, number.value.denominator)


def same_value(first: Any, second: Any, *_: int) -> bool:
    """Stands in for math-verify's numeric test, to which all small numbers are equal. False leaves it to algebra."""
    first, second = first.doit(), second.doit()
    if isinstance(first, sympy.MatrixBase) and isinstance(second, sympy.MatrixBase):
        pairs = zip(first, second, strict=True)
        return first.shape == second.shape and all(same_value(a, b) or sympy_symbolic_eq(a, b) for a, b in pairs)
    if not all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (first, second)):
        return False
    if first.is_Rational and second.is_Rational:
        return bool(first == second)
    difference = abs(first.evalf(100) - second.evalf(100))
    if first.is_Float or second.is_Float:
        return bool(difference <= max(_half_last_place(side) for side in (first, second) if side.is_Float))
    return bool(difference <= abs(first.evalf(100)) / 10**90)


def _half_last_place(decimal: sympy.Float) -> sympy.Expr:
    digits, _, exponent = str(decimal).partition("e")
    places = max(len(digits.partition(".")[2].rstrip("0")), 6)
    return sympy.Integer(10) ** (int(exponent or 0) - places) / 2


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    if _NUMBERS_SIDE_BY_SIDE.search(latex):
        raise ValueError("Two numbers with nothing between them are neither a product nor a sum.")
    if (number := read_number(latex)) and not number.slack:
        return sympy.Rational(number.value.numerator, number.value.denominator)
    if len(terms := latex.split(":")) > 2 and not re.search("[=,;]", latex):  # It would divide the terms of 2:5:7.
        return sympy.Tuple(*(_parse(term.strip()) / _parse(terms[0].strip()) for term in terms))
    if _INEQUALITY.search(latex := _SET_BUILDER.sub(r"\1", latex).strip()):
        # It reads both "or" and "and" as a comma.
        for word, join in ((_OR, sympy.Or), (_AND, sympy.And)):
            parts = word.split(latex)
            if len(parts) > 1 and all("=" in part or _INEQUALITY.search(part) for part in parts):
                joined = join(*(_parse(part.strip()) for part in parts))
                if join is sympy.Or or len(joined.free_symbols) == 1:
                    return joined
    if _DROPPED.search(latex):
        raise ValueError("The parser would leave out a part of this.")
    if "c" not in re.sub(r"\\[a-z]+", "", latex):  # A constant of integration comes in either case.
        latex = re.sub(r"(?<!\\mathbb\{)C", "c", latex)
    latex = _PRIMED.sub(lambda mark: "_{" + ("p" * mark[0].count("'") or "t") + "r}", latex)
    latex = _GROUPED_DIGITS.sub(lambda digits: digits[0].replace(",", ""), latex)
    latex = _BARE_ARGUMENT.sub(r"\1(\2)\\cdot ", latex)
    latex = _E_NOTATION.sub(r"(\1\\cdot10^{\2})", _BRACKETED_FACTOR.sub(r"\1\\cdot ", latex))
    expression = latex2sympy(
        normalize_latex(latex, _NORMALISATION),
        is_real=not should_treat_as_complex(latex),
        convert_degrees=bool(TRIGONOMETRY.search(latex)),
        normalization_config=None,
        conversion_config=_CONVERSION,
    )
    # It compares chains link by link, so all of them are made to ascend.
    if isinstance(expression, And) and all(isinstance(link, sympy.Gt | sympy.Ge) for link in expression.args):
        return And(*(link.reversed for link in reversed(expression._unsorted_args)))
    return expression


def _region(expression: Any) -> Any:
    """The set of reals that an interval, or inequalities in one variable, describe. Else None."""
    if isinstance(expression, sympy.Eq) and isinstance(expression.rhs, sympy.Set):
        expression = expression.rhs
    if isinstance(expression, sympy.Interval | sympy.Union | sympy.Complement | sympy.Intersection):
        return expression.doit()
    if not expression.atoms(sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge, sympy.Ne) or len(expression.free_symbols) != 1:
        return None
    conditions = expression.args if isinstance(expression, sympy.FiniteSet) else [expression]
    try:
        regions = [unwrap_fcs(condition).doit().as_set() for condition in conditions]
    except Exception:  # noqa: BLE001 - SymPy has many ways to say that it cannot solve an inequality
        return None
    # A comma means "and", unless nothing meets all the conditions.
    common = sympy.Intersection(*regions)
    return sympy.Union(*regions) if common.is_empty else common


def _parts(expression: Any) -> list[Any]:
    """The values in a tuple, set, union, interval or matrix; else the expression itself."""
    if isinstance(expression, sympy.Interval):
        return [expression.start, expression.end]
    if isinstance(expression, sympy.Eq):
        return _parts(expression.rhs)
    if isinstance(expression, sympy.Tuple | sympy.FiniteSet | sympy.Union | sympy.MatrixBase):
        return [part for entry in (expression if expression.is_Matrix else expression.args) for part in _parts(entry)]
    return [expression]


def _magnitude(expression: Any, seed: int = 0) -> float | None:
    if not isinstance(expression, sympy.Expr) or expression.is_Matrix:
        return None
    if expression.has(sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit, sympy.Derivative):
        return None
    point = {name: sympy.Float(0.5 + random.Random(f"{name} {seed}").random()) for name in expression.free_symbols}
    try:
        magnitude = abs(expression.evalf(20, subs=point))
    except (ArithmeticError, AttributeError, NotImplementedError, TypeError, ValueError):  # so algebra has to decide
        return None
    return float(magnitude) if magnitude.is_Number and magnitude.is_finite else None
