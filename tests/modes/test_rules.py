"""Each built-in rule puts rewordings together and differences apart."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxent_grpo.errors import UserError
from maxent_grpo.modes import embedding, rules
from maxent_grpo.modes.rules import build_rule


def labels(rule, texts, prefill="", **options):
    row = {"prompt": f"Go.\n{prefill}", "prefill": prefill}
    return build_rule(rule, **options).label_groups([([prefill + text for text in texts], row)])[0]


def assert_modes(rule, modes):
    """`modes` holds a list of texts for each mode."""
    found = labels(rule, [text for mode in modes for text in mode])
    expected = [number for number, mode in enumerate(modes) for _ in mode]
    assert [list(dict.fromkeys(found)).index(label) for label in found] == expected, found


@pytest.mark.parametrize(
    "modes",
    [
        [[f"<answer>{sum_}</answer>"] for sum_ in ("3*8", "20+4", "30-6", "12*2", "24")],
        [[r"\boxed{1,2,3}", r"So \boxed{1, 2, 3}.", "[1, 2, 3]"], [r"\boxed{3,2,1}"]],
        [
            ["Paris has 2 airports", "<answer>Paris has 2 airports.</answer>"],
            ["<answer>Water has 2 hydrogens.</answer>"],
        ],
        [[": apple", '"apple"', "APPLE!\n", "- **Apple**", "«apple»", "(apple).", r"$\boxed{\text{Apple}}$"], ["pear"]],
        [
            [
                "<think>pear</think> apple",
                "pear?</think>apple",
                "apple<think>cut off",
                r"\boxed{pear} <answer>apple</answer>",
            ]
        ],
        [[r"<answer>It is \boxed{3 * 8}</answer>", "3*8"], ["New  York", "new\nyork"], ["Cafe\u0301", "café"]],
        [["3", "3."], ["-3", "−3", ": -3"], [".3"], ["3%", "3 %."], ["x"], ["-x"], ["C"], ["C#"], ["C++"]],
        [["1 23"], ["12 3"], ["(0, 1)"], ["[0, 1]"], ["(())"], ["()()"], ["()"], ["?!"], ["..."], ["", " "]],
    ],
)
def test_text(modes):
    assert_modes("text", modes)


def test_answer_is_the_graders_equality():
    halves = [r"\boxed{0.5}", r"It is \boxed{\frac{1}{2}}.", "Half of one.\n#### 1/2"]
    unanswered = "I really could not tell you that"
    assert_modes("answer", [halves, [r"\boxed{2}"], [unanswered, unanswered]])
    assert labels("answer", halves) == ["0.5"] * 3


def test_answer_follows_the_answer_pattern():
    texts = ["Result: 4. It took 2 tries.", "Result: 5. It took 2 tries."]
    assert labels("answer", texts, answer_pattern=r"Result: (\d+)") == ["4", "5"]


def test_a_prefill_may_open_a_box_or_a_program_but_is_no_part_of_an_answer():
    assert labels("text", [": apple", ' "apple"'], prefill="I pick the word") == ["apple"] * 2
    assert labels("text", ["3*8} ok", "3 * 8}"], prefill="So \\boxed{") == ["3*8"] * 2
    assert labels("text", ["hm</think>apple"], prefill="<think>") == ["apple"]
    assert len(set(labels("code", ["a): return a", "b): return b"], prefill="def f("))) == 1
    assert labels(lambda text, row: text, ["apple"], prefill="I pick ") == ["apple"]


TOTAL = "def total(xs):\n    s = 0\n    for x in xs:\n        s += x\n    return s"


@pytest.mark.parametrize(
    "modes",
    [
        [
            [
                TOTAL,
                TOTAL + "  # ok",
                f"<think>```python\npass\n```</think>Here:\n```python\n{TOTAL}\n```\nDone.",
                'def total(items):\r\n\t"""Add."""\r\n\n\tx=(0)\r\n\tfor s in items: x+=s\r\n\t"done"\r\n\treturn x',
            ],
            [TOTAL.replace("+=", "-=")],
            [TOTAL.replace("return s", "return x")],
            [TOTAL.replace("total", "other")],
        ],
        [["f = lambda a, b: a - b", "f = lambda b, a: b - a"], ["f = lambda a, b: b - a"]],
        [
            ["def f(a): return min(a)"],
            ["def f(a): return max(a)"],
            ["def f(a): return a.min"],
            ["def f(a): return a.b"],
        ],
        [["def f(): return '# a'", 'def f(): return "# a"'], ["def f(): return '# b'"]],
        [["def f(): 'only this'", "def f(): pass"]],
        # A local name may hide a built-in one, in its own scope alone.
        [[f"def f({name}): return {name}\ndef g(a): return sum(a)" for name in ("sum", "b")]],
        [[f"def f(x): return [{name} for {name} in x], x" for name in ("x", "y")]],
        [[f"def f(a): return [({name} := b) for b in a], {name}" for name in ("c", "len")]],
        [[f"def {h}({a}): return {h}({a})\ndef f(x): return {h}({a}=x)" for h, a in ("hk", "gj")]],
        [[f"def f():\n {n} = 0\n def g():\n  nonlocal {n}\n  {n} = 1\n return {n}" for n in "ab"]],
        [[f"def f():\n global {n}\n {n} = 1\ndef g(): return {n}" for n in "ab"]],
        [[f"import math as {m}\ntry: {m}.e\nexcept OSError as {e}: print(f'{{{e}}}')" for m, e in ("me", "xy")]],
        [[f"match input():\n case [{a}, *{b}]: print({a}, {b})" for a, b in ("ab", "cd")]],
        [[f"class A:\n k = 1\n def m({me}): return {me}.k" for me in ("self", "me")], ["class A:\n j = 1"]],
        [["from math import sin\nprint(sin(1))"], ["from math import cos\nprint(cos(1))"]],
        [["    a = 1\n    return a\n\nprint(2)", "\tb = 1  # one\n\treturn b\nprint(2)"]],
        [["int f() { return 1; }", "int f(){ /* one */\n return 1; // ok\n}"], ["int f() { return 2; }"]],
        [["def f(:\n  return '\\d'", "def f( : return '\\d' # ok"]],
    ],
)
def test_code(modes):
    assert_modes("code", modes)


def test_code_is_not_run(tmp_path):
    labels("code", [f"open({str(tmp_path / 'made')!r}, 'w')"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("She has 16 - 7 = <<16-7=9>>9 eggs.\nThat makes 9 * 2 = $<<9*2=18>>18.\n#### 18", "9, 18"),
        ("She has <<16-7=9>>9 eggs", "9"),
        ("<think>Pay = 9 × 2 = 18.00, as eggs = 16 − 7 = 9 and 9 = 9</think> 18", "9, 18"),
        (r"\[ 16 - 7 = 9 \] so \( 9 \times 2 = \boxed{\$18} \)", "9, 18"),
        ("all = 5 red apples + 3 pears = **8** fruits", "8"),
        ("2 + 3 = 5 and 5 x 2 = 10, 10 - 12 = -2.", "-2, 5, 10"),
        ("sold = 60% of 20 = 12, and 12 times 7 equals 84", "12, 84"),
        ("a = 5\n- 3 of them are red", "5"),
        (r"a = 1/2, b = .50, c = \dfrac{1}{2}, d = 1,200, e = 1{,}200, f = 1 1/2", "0.5, 1.5, 1200"),
        ("0.1 + 0.2 = 0.30000000000000004 = 0.3", "0.3"),
        (r"y = 2x, r = 2\pi, n = 3(4 + 1), so x = 7", "7"),
        ("x <= 3, y >= 4, z != 5, 1 = 1/0. The answer is 18.", "no steps"),
    ],
)
def test_steps(text, label):
    assert labels("steps", [text]) == [label]


def test_steps_tell_two_derivations_of_one_answer_apart():
    assert_modes("steps", [["3+4 = 7, 7*2 = 14", "Twice (4+3=7) is 2*7=14"], ["3*2 = 6, 4*2 = 8, 6+8 = 14"]])


@pytest.fixture
def encoded(monkeypatch):
    """Stands in for the model: a text is an angle in degrees. The list holds the calls."""
    calls = []

    def encode(texts):
        calls.append(texts)
        angles = np.radians([float(text) for text in texts])
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)

    monkeypatch.setattr(rules, "load_encoder", lambda name: encode)
    return calls


def test_a_chain_of_cosines_joins_texts_and_one_call_embeds_all_groups(encoded):
    rule = build_rule("embedding", similarity=np.cos(np.radians(11)))
    groups = [["0", "30", "90", "20", "<think>90</think>10"], ["0", "20"], ["5", "5"], []]
    found = rule.label_groups([(texts, {}) for texts in groups])
    assert found == [["0", "0", "90", "0", "0"], ["0", "20"], ["5", "5"], []]
    assert encoded == [["0", "30", "90", "20", "10"]]


def test_the_real_embedding_model():
    pytest.importorskip("sentence_transformers")
    cats = ["The cat is sleeping on the sofa.", "<think>Hm.</think>On the sofa, the cat is sleeping."]
    assert_modes("embedding", [cats, ["The train left at noon."], ["\ud800\0" + "word " * 20_000], [""]])


def test_embedding_says_what_it_lacks(monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"maxent-grpo\[embedding\]"):
        patch.setattr(embedding, "find_spec", lambda name: None)
        build_rule("embedding", embedding_model=str(tmp_path))
    pytest.importorskip("sentence_transformers")
    with pytest.raises(UserError, match="mode_embedding_model: cannot load"):
        build_rule("embedding", embedding_model=str(tmp_path))
    monkeypatch.setattr("transformers.integrations.is_deepspeed_zero3_enabled", lambda: True)
    with pytest.raises(UserError, match="ZeRO-3"):
        build_rule("embedding", embedding_model=str(tmp_path))


@pytest.mark.parametrize("rule", ["answer", "text", "code", "steps"])
def test_broken_and_huge_completions_get_short_labels(rule):
    pieces = ["(", "1+", "-", "9", "= 1", "=1,000", " ", "\\boxed{", "<answer>", "<<", "'", "/*", "x=1\n", "\0\ud800"]
    texts = [piece * (100_000 // len(piece)) + "1" for piece in pieces] + ["x=0x" + "f" * 100_000, "1+" * 200 + "1"]
    assert all(0 < len(label) <= 60 and label.isprintable() for label in labels(rule, texts))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"=1 2.,/-x(){}[]\n:#'\\%", "\\frac{", "def f", "lambda ", "global x", "٣", "²"])))
def test_a_keyed_label_depends_on_its_text_alone(pieces):
    text = "".join(pieces)
    for rule in ("text", "code", "steps"):
        assert build_rule(rule).keyed
        assert labels(rule, ["other", text])[1] == labels(rule, [text])[0]


def test_long_answers_that_start_alike_stay_apart():
    first, second = labels("text", ["word " * 50 + end for end in "ab"])
    assert first != second and first.startswith("word word")


def test_an_unknown_rule_names_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'steps'"):
        build_rule("step")


def test_another_process_gives_the_same_labels_without_torch():
    program = (
        "import sys; from maxent_grpo.modes.rules import build_rule\n"
        "print(build_rule(lambda text, row: set(text)).label_groups([(['the quick brown fox'], {})])[0][0])\n"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-X", "utf8", "-c", program], encoding="utf-8")
    assert [printed.strip()] == labels(lambda text, row: set(text), ["fox brown quick the"])
