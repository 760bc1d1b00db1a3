import pytest

from maxent_grpo.rewards.programs import program_of

PROGRAM = "def f(x):\n    return x"


@pytest.mark.parametrize(
    "text",
    [
        PROGRAM,
        f"Here:\n```python\n{PROGRAM}\n```\nIt returns x.",
        f"```\nwrong\n```\nOr rather ```py\n{PROGRAM}```",
        f"<think>```python\nwrong\n```</think>\n{PROGRAM}",
        f"draft</think><answer>```python\n{PROGRAM}\n```</answer>",
        f"<answer>\n{PROGRAM}\n</answer>",
        f"```python\n{PROGRAM}",
        f"```python\n{PROGRAM}\n```\nFor example:\n```python",
        f"{PROGRAM}\n```\n",
        f"```python\n{PROGRAM}\n```".replace("\n", "\r\n"),
        "1. Write it:\n   ```python\n   def f(x):\n       return x\n   ```",
    ],
)
def test_the_program_is_found(text):
    assert program_of(text) == PROGRAM


@pytest.mark.parametrize("program", ['fence = "```"\nprint(fence)', "    return x"])
def test_a_bare_program_is_left_as_it_is(program):
    assert program_of(program) == program


def test_a_longer_fence_holds_shorter_ones():
    assert program_of("````python\ns = '''\n```\n'''\n````") == "s = '''\n```\n'''"


def test_reasoning_that_never_ends_holds_no_program():
    assert program_of(f"<think>```python\n{PROGRAM}\n```") == ""


@pytest.mark.parametrize("piece", ["`", " ", "```\n", "``` ", "<answer>"])
def test_long_junk_does_not_stall_the_search(piece):
    assert program_of(piece * 100_000 + f"\n</think>```python\n{PROGRAM}\n```") == PROGRAM
    assert "x" in program_of("```\nx" + piece * 100_000 + "x")
