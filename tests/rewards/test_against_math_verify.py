"""Whatever plain math-verify pays for a boxed LaTeX answer, the grader pays, but for the list in docs/rewards.md."""

import logging
import os
import random

import math_verify
import pytest

from maxent_grpo.rewards import accuracy_reward

PAIRS = int(os.environ.get("MATH_VERIFY_PAIRS", "120"))

# Where math-verify is wrong: the cause, a gold, and an answer that it pays. The generator writes none of these.
EXCEPTIONS = [
    ("rounds to six places", "0.0000003", "0.0000004"),
    ("ignores letter case", r"\frac{m}{M}", r"\frac{M}{m}"),
    ("takes a last letter for a unit", "2", "2t"),
    ("drops any last words", "2", r"2\text{ million}"),
    ("drops any last words", r"18\text{ cm}^2", r"18\text{ m}^2"),
    ("drops signs", "f", "f'"),
    ("drops signs", r"\frac{\pi}{4}", r"\frac{\pi}{4}^\circ"),
    ("drops signs", "52_8", "52_9"),
    ("drops signs", "1,2,3", r"1,2,3,\ldots"),
    ("works out times, dates and long ratios", "6:40", "3:20"),
    ("works out times, dates and long ratios", "2021-03-09", "2021-09-03"),
    ("works out times, dates and long ratios", "2:5:7", "2:7:5"),
    ("reads and as or", r"t<-2\text{ or }t>5", r"t<-2\text{ and }t>5"),
    ("adds numbers that stand side by side", "5", "2(3)"),
    ("multiplies the letters of a word", "east", "seat"),
]

# Each row spells one thing in several ways. A and B are values, X is a variable, and M and N are small numbers.
VALUES = [
    ["M", "M.0", r"\mathbf{M}", r"\frac{M0}{10}", r"\sqrt{M^2}", "|-M|"],
    ["-M", r"-\frac{M}{1}", "(-M)"],
    [r"\frac{M}{N}", r"\dfrac MN", "M/N", r"\tfrac{M0}{N0}", r"M\div N", r"M\cdot N^{-1}"],
    [r"M\frac{1}{N}", r"M+\frac1N", r"M \dfrac{1}{N}"],
    ["0.MN", ".MN", r"\frac{MN}{100}", r"MN\%", r"M.N\times10^{-1}"],
    [r"M\sqrt{N}", r"M\sqrt N", r"\sqrt{N}\cdot M", r"M\cdot N^{1/2}", r"\frac{M\cdot N}{\sqrt{N}}"],
    [r"\frac{M\pi}{N}", r"\frac{M}{N}\pi", r"M\pi/N"],
    [r"\ln M+\ln N", r"\ln(M\cdot N)"],
    [r"\log_{N}M", r"\frac{\ln M}{\ln N}"],
    ["e^{M}", r"\exp(M)", r"\mathrm{e}^M"],
    [r"\binom{1M}{2}", r"\dbinom{1M}{2}", r"\frac{1M\cdot(1M-1)}{2}"],
    ["M+Ni", "Ni+M", r"M+N\mathrm{i}"],
]
FORMULAS = [
    ["MX+N", "N+MX", r"M\cdot X+N", "M*X + N"],
    ["(X+M)(X-M)", "X^2-M^2", r"\left(X-M\right)\left(X+M\right)"],
    [r"\frac{X+M}{N}", r"\frac{X}{N}+\frac{M}{N}", "(X+M)/N"],
    [r"\lfloor X/N\rfloor+M", r"M+\left\lfloor\frac{X}{N}\right\rfloor"],
    [r"\lceil\sqrt{X+M}\rceil", r"\left\lceil(X+M)^{1/2}\right\rceil"],
    ["|X-M|", r"\left|M-X\right|"],
    [r"\sin^2(MX)", r"1-\cos^2(MX)"],
    ["M^{X+1}", r"M\cdot M^X"],
    ["(X+1)!", r"(X+1)\cdot X!"],
    [r"\max(X,M)", r"\max(M,X)"],
    [r"\frac{1}{X+M}", "(X+M)^{-1}"],
]
FRAMES = [
    ["A", "w=A", "{A}", r"\displaystyle A", r"A\text{ cm}", r"A \mbox{ square units}", r"\left(A\right)"],
    ["A, B", "B, A", r"\{A,B\}", r"A\text{ and }B", r"w=A\text{ or }w=B", r"w_1=A,\ w_2=B", r"w\in\{B,A\}"],
    ["(A,B)", r"\left( A, B \right)", "A,B", "(v,w)=(A,B)"],
    ["(A,B,M)", "A, B, M", "[A,B,M]"],
    ["(A,M),(B,N)", r"\{(B,N),(A,M)\}"],
    [r"\begin{pmatrix}A\\ B\end{pmatrix}", r"\begin{bmatrix} A \\ B \end{bmatrix}"],
    ["w=A+v", "v+A=w", "w-v=A", "2w=2v+2(A)"],
    [r"M\pm\sqrt{N}", r"M+\sqrt{N},M-\sqrt{N}"],
    [r"-M<X\le N", "(-M,N]", r"X\in(-M,N]", r"N\ge X>-M", r"-M<X\leqslant N"],
    [r"X\ge M", r"M\leq X", r"[M,\infty)", r"[M,+\infty)", r"X-M\ge0"],
    [r"(-\infty,-M)\cup(N,\infty)", r"(N,\infty)\cup(-\infty,-M)", r"X<-M\text{ or }X>N", "X>N, X<-M"],
    ["M,N00", "MN00", r"M{,}N00", r"\$M,\!N00", r"M.N\times10^3"],
    [r"MN^\circ", "MN", r"MN^{\circ}", r"MN\text{ degrees}"],
    ["M:N", r"\frac{M}{N}", "M : N"],
]


def pair(rng):
    """A gold and an answer: two spellings of one thing, though one time in five with a number changed."""
    frame = rng.choice(FRAMES[:1] * 6 + FRAMES)
    parts = {name: rng.choice(VALUES + FORMULAS) for name in "AB"}
    digits = dict(zip("MN", map(str, rng.sample(range(2, 10), 2)), strict=True)) | {"X": rng.choice("xnk")}

    def spell(digits):
        text = rng.choice(frame).translate(str.maketrans({name: rng.choice(row) for name, row in parts.items()}))
        return text.translate(str.maketrans(digits))

    return spell(digits), spell(digits | ({"M": str(rng.randrange(2, 10))} if rng.random() < 0.2 else {}))


def plain_pays(gold, answer):
    parsed = (math_verify.parse(rf"$\boxed{{{text}}}$", parsing_timeout=None) for text in (gold, answer))
    return math_verify.verify(*parsed, timeout_seconds=None)


def we_pay(gold, answer):
    return accuracy_reward([rf"So $\boxed{{{answer}}}$."], answer=[gold]) == [1.0]


@pytest.fixture(autouse=True)
def _no_warning_of_time_limits(caplog):
    caplog.set_level(logging.ERROR, logger="math_verify")


def test_what_math_verify_pays_is_paid():
    rng = random.Random(0)
    paid = [(gold, answer) for gold, answer in (pair(rng) for _ in range(PAIRS)) if plain_pays(gold, answer)]
    assert sum(gold != answer for gold, answer in paid) > PAIRS / 2
    assert [case for case in paid if not we_pay(*case)] == []


@pytest.mark.parametrize(("cause", "gold", "answer"), EXCEPTIONS)
def test_each_exception_is_one(cause, gold, answer):
    assert plain_pays(gold, answer)
    assert not we_pay(gold, answer)
