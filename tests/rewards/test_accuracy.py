import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from maxent_grpo.errors import UserError
from maxent_grpo.rewards import accuracy_reward, accuracy_strict_reward

FILES = [Path(__file__).parent / name for name in ("answers.jsonl", "more-answers.jsonl")]
CASES = [json.loads(line) for file in FILES for line in file.read_text("utf-8").splitlines()]

# gold, boxed answers that are paid, boxed answers that are not
BOXED = [
    ("1250", ["1,250", "1{,}250", r"1,\!250", "1 250", "1250.00", r"\$1\,250", "1.25e3", "+1250"], ["1.250", "1, 250"]),
    ("18", [r"18 \text{ dollars}", r"\text{18 eggs}", "18 red eggs", r"\mathbf{18}", "x = 18", "１８"], ["18x", "-18"]),
    ("18", [r"9 \times 2 = 18", "18th", r"18^{\circ}", "18°", r"\frac{36}{2}", r"{18}", "2(9)"], ["18!", "18^2"]),
    ("18", [r"\approx 18", "18cm", r"18\,\mathrm{m/s^2}", r"\boxed{18}", "18."], ["18.000001", "18i", r"18\pi", "9 9"]),
    ("18", [r"\textbf{(B)}\ 18"], [r"18 \text{ million}", r"18\mathrm{e}", "18 squared", "2 9", r"\sqrt{18}", "x<18"]),
    ("4", ["four"], ["4 or 5", r"4 \text{ or } 5", r"\pm 4", "4, 5", r"\text{not } 4", r"4 \text{ or more}", "4/0"]),
    ("5", [], ["4 or 5", "x=4 or x=5", "x=4, x=5", "2(3)", r"x \ne 5", "x != 5", "x >= 5", r"\{4,5\}", "4-5"]),
    ("24", ["2(3)(4)", r"\frac{4}{2}(12)", r"2 \cdot 12", "4!", r"\binom{24}{1}"], ["20(4)", "(20)(4)"]),
    ("9.8", [r"9.8\ \mathrm{m\,s^{-2}}", r"9.8\frac{\text{m}}{\text{s}^2}"], [r"9.8\mathbf{v}", r"9.8\text{x}"]),
    ("42", [r"\text{Answer: 42}", r"\color{red}{42}"], [r"42 \text{ is wrong}", r"42 \text{ tenths}"]),
    (r"0.1\overline{6}", ["1/6"], ["0.16"]),
    (r"\sin(2x)", [r"2\sin x\cos x"], [r"2\sin x"]),
    (r"\text{4:30 p.m.}", ["4:30 PM"], ["4:30 a.m."]),
    ("n", [r"\frac{n!}{(n-1)!}"], ["n+1", "m"]),
    ("7200", ["$7200/year"], []),
    ("3mg", [r"3 \cdot m g"], ["3"]),
    (r"\frac{1}{2} mgh", [r"\frac{mgh}{2}"], ["0.5"]),
    (r"x \ge 3", [r"[3, \infty)", r"3 \leq x"], ["x > 3", "3"]),
    (r"\log_2 8", ["3"], ["8"]),
    (r"\emptyset", [r"\{\}"], ["0"]),
    (r"\infty", [r"+\infty", "∞"], [r"-\infty", "0"]),
    ("5 cm", ["5", r"5\text{ centimeters}", "5cm"], ["5 m", r"5 \text{ kg}", "50"]),
    ("2500000", ["2.5 million", r"\$2.5 \text{ million}", r"2.5 \times 10^6", "2.5 million people"], ["2.5"]),
    ("3 hours 20 minutes", [r"3 \text{ hours } 20 \text{ minutes}"], ["20", "3"]),
    ("2t", [r"2 \cdot t", "t+t"], ["2"]),
    ("2m", ["2 m", r"m \cdot 2"], ["2"]),
    (r"\frac{1}{3}", ["1/3", r"\frac13", r"\tfrac{2}{6}", "0.333333", "⅓", "3^{-1}"], ["0.33", "0.333334", "3"]),
    (r"1\frac{4}{5}", ["1.8", "9/5", "1 4/5"], ["4/5", "1"]),
    (r"-2\frac12", ["-2.5", r"\frac{-5}{2}"], ["-1.5", "-1"]),
    (r"12.5\%", ["12.5", "0.125", "12.5 percent", r"\frac{1}{8}", r"12\frac{1}{2}\%"], [r"0.125\%", "1250", "12"]),
    ("4.5e33", [r"4.5 \times 10^{33}", r"45\cdot10^{32}", "4.5×10³³", "4.5E+33", "4.5*10**33"], ["4.5e32", "4.5"]),
    (r"1.6\times10^{-19}", ["1.6e-19", r"1.60 \times 10^{-19}\,\mathrm{C}", "1.6 x 10^-19"], ["1.7e-19", "0", "1.6"]),
    (r"1.6\times10^{-19}", [r"\frac{1.6}{10^{19}}"], [r"\frac{1.7}{10^{19}}", "10^{-19}", "0.0"]),
    (r"3\times10^{8} \mathrm{~m} / \mathrm{s}", ["3e8", "300,000,000 m/s"], ["3e9"]),
    (r"\frac{a}{b}e^{-t}", [r"\frac{a e^{-t}}{b}", r"\frac{a}{b \mathrm{e}^t}", r"a\exp(-t)/b"], [r"\frac{a}{b}"]),
    ("3.e8", ["3e8", r"3.\times10^{8}"], ["3"]),
    ("-1./3", [r"-\frac13"], ["-1", "1/3"]),
    ("np.arcsin(10/13)", [r"\arcsin\frac{10}{13}"], ["10/13"]),
    ("2*np.pi*np.sqrt(2)", [r"2\sqrt{2}\pi"], [r"2\pi"]),
    (r"\frac{m}{M}", ["m/M"], ["1", r"\frac{M}{m}"]),
    (r"\frac{1}{2} m v^{2}", ["0.5mv^2", r"\frac{mv^2}{2}"], ["mv^2", "0.5"]),
    (r"\frac{1}{2^{99}}", ["2^{-99}"], [r"\frac{1}{2^{98}}", "0"]),
    (r"10^{-30}\pi", [r"\frac{\pi}{10^{30}}"], [r"10^{-31}\pi"]),
    ("10^{30}", ["1" + "0" * 30], ["1" + "0" * 29 + "1"]),
    (r"$\frac{\sqrt{2}}{2}$", [r"\frac{1}{\sqrt2}", "√2/2", "0.707107", "sqrt(2)/2"], ["0.7", "0.707108", "2"]),
    (r"\(x^2 - 1\)", ["(x-1)(x+1)", "y = x^2-1", "x²−1"], ["x^2+1", "y^2-1"]),
    ("$$42$$", ["42", "$42$"], ["4"]),
    (r"2\pi", ["2π", "2 pi", r"2\pi \text{ cm}", r"2\pi \approx 6.28"], ["2", "6.28"]),
    ("(3,4]", [r"\left(3, 4\right]", r"3 < x \le 4", r"x \in (3,4]"], ["[3,4]", "(3,4)", "4"]),
    (r"(-\infty, 2) \cup (3, \infty)", [r"(3,\infty)\cup(-\infty,2)", "(-∞,2)∪(3,∞)"], [r"(3,\infty)"]),
    ("(1,2,3)", ["(1, 2, 3.0)", r"\left(1,\frac42,3\right)"], ["(3,2,1)", "(1,2)", "123"]),
    ("(0.0000003, 1)", ["(3e-7, 1)"], ["(0.0000004, 1)"]),
    ("(5,100)", ["(5, 100)", "(5.0,100)"], ["5100"]),
    ("-2,1", ["1, -2", r"x=1 \text{ or } x=-2", r"\{1,-2\}", r"1 \text{ and } -2"], ["1", "-2,1,3"]),
    (r"1 \pm \sqrt{19}", [r"1+\sqrt{19}, 1-\sqrt{19}"], [r"1+\sqrt{19}"]),
    ("x=5", ["5", "x = 5.0"], ["y=5", "x=6"]),
    ("y = 2x + 3", ["y=3+2x", "2x+3", "2x - y + 3 = 0"], ["3", "y=2x"]),
    ("5x - 7y + 4 = 0", ["-5x+7y-4=0"], ["0"]),
    ("6 - 5i", ["-5i+6", r"6-5\mathrm{i}"], ["6", "6+5i"]),
    (r"\begin{pmatrix} 1/5 \\ -2 \end{pmatrix}", [r"\begin{bmatrix}0.2\\-2\end{bmatrix}"], ["-2"]),
    ("52_8", ["52_{8}", "52"], ["52_9", "42"]),
    ("3:4", ["3 : 4"], ["4:3", "3", "4"]),
    (r"\text{east}", ["East", r"\textbf{east}", r"\text{East.}"], ["seat", "west", "east or west"]),
    ("No", ["no"], ["on", "yes or no", "0"]),
    ("New York", [r"\text{new york}"], ["York"]),
    ("ab", ["ba", r"a \cdot b"], ["a"]),
    (r"\text{(C)}", ["C", "c", "C)", r"\textbf{(C)}\ 12", "C. Paris", "Option C"], ["C or D", "(C) (D)", "C, D", "D"]),
    ("E", [r"\text{(E)}"], ["2.718282", "A"]),
    (True, [r"\text{true}"], ["false"]),
    (0.1 + 0.2, ["0.3"], ["0.30001"]),
    (1e-7, ["10^{-7}"], ["0"]),
    (np.int64(7), ["7"], ["8"]),
    (["1/2", "half"], ["0.5", "half"], ["2"]),
    ("Twice 9 is 18.\nA: 18", ["18"], ["9"]),
    ("We add 2 and 3, so the answer is 5.", ["5"], ["2", "3"]),
    (r"So $x = \boxed 7$, after 2 steps.", ["7"], ["2"]),
    (r"The roots are $\boxed{2}$ and $\boxed{3}$.", ["3, 2"], ["3"]),
]

# completion, a gold that it meets (if any), golds that it does not
WRITTEN = [
    ("18", "18", ["1"]),
    (r"3\sqrt{5}", r"\sqrt{45}", ["3", "5"]),
    ("(3, 4)", "(3,4)", ["4"]),
    ("The answer is 18. I checked it 2 times.", "18", ["2"]),
    ("The answer is 18 because 9 times 2 makes that.", "18", ["2"]),
    ("**Final Answer:** $1,250.50", "1250.5", ["50"]),
    ("**Final Answer**\n\\[\n\\frac{1}{2}\n\\]", "0.5", ["2"]),
    (r"So the answer is $x^2 + 1$.", "1+x^2", ["1"]),
    ("It costs $5 and then $7, so she pays **$12**.", "12", ["5", "7"]),
    ("She makes 9 * 2 = $<<9*2=18>>18 every day.", "18", ["9"]),
    ("He has 3 bags.\nThat is 3 x 4 = 12 apples (in total).", "12", ["4"]),
    ("It fell to -7 degrees.", "-7", ["7"]),
    ("That leaves 3/4 of the cake.", "0.75", ["4"]),
    ("The share is 25%.", "25", ["2"]),
    ("It is 60 km/h.", "60", []),
    ("Twice 9 is 18\nA: 18", "18", ["9"]),
    ("#### Step 1\nTake 9.\n#### Step 2\nShe has 18 eggs.", "18", ["2"]),
    ("#### 18\nI hope these 2 steps help.", "18", ["2"]),
    ("The correct answer is (C).", "C", ["B"]),
    ("Answer: B) 12", "B", ["C"]),
    ("The answer is yes, since 4 is even.", "Yes", ["4"]),
    ("No, 9 is not prime.", "no", ["9"]),
    ("The answer is 12 and 35.", "35, 12", ["12", "35"]),
    (r"Put it in \boxed{}. The answer is 4.", "4", []),
    ("It is 5, not 4.", "5", ["4"]),
    ("The answer is not 4.", None, ["4"]),
    ("The answer is 4 or 5.", None, ["4", "5"]),
    ("It is either 4 apples or maybe 5 apples.", None, ["4", "5"]),
    ("The answer is 4. Or perhaps 5.", None, ["4", "5"]),
    ("The answer is A or B.", None, ["A", "B"]),
    ("1 2 3 4 5", None, ["1", "5", "15", "120"]),
    ("It could be 1, 2, 3, 4, 5", None, ["1", "5"]),
    ("#### 4 or 5", None, ["4", "5"]),
    (r"$\boxed{4}$ or $\boxed{5}$", None, ["4", "5"]),
    (r"\boxed{4} or \boxed{4}", "4", []),
    (r"The answer is $\boxed{4}$, or maybe 5.", None, ["4", "5"]),
    (r"The answer is 4 or \boxed{5}.", None, ["4", "5"]),
    ("<answer>4</answer> or 5", None, ["4", "5"]),
    (r"That is \boxed{1250} or 1,250.", "1250", []),
    (r"That is \boxed{\frac13} or 0.33.", "1/3", []),
    (r"It takes \boxed{120}, or 2 hours.", "120", ["2"]),
    (r"So it is 2 + 3, or \boxed{5}.", "5", ["3"]),
    (r"\boxed{4", None, ["4"]),
    ("<answer>4 or 5</answer>", None, ["4", "5"]),
    ("<answer>4</answer> or <answer>5</answer>", None, ["4", "5"]),
    ("<answer>4</answer> Sorry: <answer>5</answer>", "5", ["4"]),
    ("<answer>\nShe earns 18 dollars.\n</answer>", "18", []),
    (r"<answer>In 2 steps, $\boxed{18}$</answer>", "18", ["2"]),
    (r"Perhaps \boxed{60}. <answer>61</answer>", "61", ["60"]),
    (r"maybe \boxed{60}</think>It is 61.", "61", ["60"]),
    (r"<think>\boxed{60}</think>", None, ["60"]),
]


def grade(gold, completion):
    return accuracy_reward([completion], answer=[gold])[0]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_reported_cases_get_their_reward(case):
    assert grade(case["answer"], case["completion"]) == case["reward"]


@pytest.mark.parametrize(("gold", "right", "wrong"), BOXED, ids=[str(row[0]) for row in BOXED])
def test_a_boxed_answer_is_paid_in_any_spelling_and_a_near_miss_is_not(gold, right, wrong):
    assert [answer for answer in right + wrong if grade(gold, rf"So \boxed{{{answer}}}.")] == right


@pytest.mark.parametrize(("completion", "right", "wrong"), WRITTEN, ids=[row[0] for row in WRITTEN])
def test_only_the_one_final_answer_of_a_completion_counts(completion, right, wrong):
    assert grade(right, completion) == (1.0 if right else None)
    assert [gold for gold in wrong if grade(gold, completion)] == []


def test_the_strict_grader_pays_only_a_box():
    completions = [r"\boxed{4}", "4", "#### 4", "<answer>4</answer>", r"<think>\boxed{4}</think>4"]
    assert accuracy_strict_reward(completions, answer=["4"] * 5) == [1.0, 0.0, 0.0, 0.0, 0.0]


@pytest.mark.parametrize("gold", [None, "", "  ", float("nan"), [], [""]])
def test_an_empty_gold_gives_none(gold):
    assert grade(gold, "4") is None


def test_conversations_are_graded_on_the_last_assistant_message():
    tool_use = [
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "content": [{"type": "text", "text": "It is 4."}]},
        {"role": "tool", "content": "5"},
    ]
    only_reasoning = [{"role": "assistant", "reasoning_content": r"\boxed{4}", "content": ""}]
    assert accuracy_reward([tool_use, only_reasoning], solution=["4", "4"]) == [1.0, 0.0]


def test_reasoning_that_the_prompt_opened_must_be_closed():
    completions = [r"it could be \boxed{4}, or", r"hmm</think>\boxed{4}"]
    assert accuracy_reward(completions, answer=["4", "4"], prompts=["2+2?\n<think>\n"] * 2) == [0.0, 1.0]


def test_solution_serves_the_rows_without_an_answer():
    assert accuracy_reward(["4", "5"], answer=["4", None], solution=["9", "5"]) == [1.0, 1.0]


@pytest.mark.parametrize("golds", [{}, {"answer": ["4"]}, {"answer": "45"}])
def test_missing_or_misshapen_golds_are_refused(golds):
    with pytest.raises(UserError, match="gold answers"):
        accuracy_reward(["4", "5"], **golds)


def test_the_grader_can_be_pickled_and_is_marked_as_correctness():
    assert pickle.loads(pickle.dumps(accuracy_reward)).is_correctness
