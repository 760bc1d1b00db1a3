"""Find the program in a completion. Nothing here runs it."""

import re
import textwrap

from maxent_grpo.rewards.answers import REASONING_CLOSES, REASONING_OPENS

# A fence may share its line with prose or a tag, as in `<answer>```python`, but it ends that line or begins it.
_OPENING_FENCE = re.compile(r"(?<!`)(`{3,}+)[ \t]*+[\w+#.-]*+[ \t]*+(?:\n|\Z)")
_CLOSING_FENCE = re.compile(r"^[ \t]*+(`{3,}+)|(?<!`)(`{3,}+)(?=[ \t]*+(?:$|</answer>))", re.MULTILINE)


def program_of(text: str) -> str:
    """The last fenced block after any reasoning, or else all that follows the reasoning, less `<answer>` tags.

    A block that the length limit cut off runs to the end of the text. The time is linear in the text's length.
    """
    text = REASONING_OPENS.split(REASONING_CLOSES.split(text)[-1], maxsplit=1)[0].replace("\r\n", "\n")
    if blocks := [block for block in _fenced_blocks(text) if block.strip()]:
        return textwrap.dedent(blocks[-1]).strip("\n").rstrip()
    # What is left of a fence here closes a block that the prompt opened.
    text = _OPENING_FENCE.split(text, maxsplit=1)[0]
    return text.rpartition("<answer>")[2].partition("</answer>")[0].strip("\n").rstrip()


def _fenced_blocks(text: str) -> list[str]:
    blocks, position = [], 0
    while opening := _OPENING_FENCE.search(text, position):
        closings = _CLOSING_FENCE.finditer(text, opening.end())
        closing = next((fence for fence in closings if len(fence[1] or fence[2]) >= len(opening[1])), None)
        blocks.append(text[opening.end() : closing.start() if closing else None])
        position = closing.end() if closing else len(text)
    return blocks
