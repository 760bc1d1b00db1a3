"""Finds the user's turn in a recorded prompt, which may begin with a system prompt and a chat template's markers."""

import re

# What opens and closes the user's turn: in a recorded conversation, and in the common chat templates.
_TURNS = [
    re.compile(f"(?:{opening})(.*?)(?:{closing}|\\Z)", re.DOTALL)
    for opening, closing in (
        (r"<\|im_start\|>user(?:<\|im_sep\|>)?", r"<\|im_end\|>"),
        (r"<\|(?:start_header_id|header_start|start_of_role)\|>user<\|\w+\|>", r"<\|(?:eot|end_of_text)"),
        (r"<start_of_turn>user", r"<end_of_turn>"),
        (r"<[|｜]user[|｜]>|<[|｜]User[|｜]>|<\|start\|>user<\|message\|>", r"</s>|<[|｜]"),
        (r"<</SYS>>|\[INST\](?!\s*<<SYS>>)", r"\[/INST\]"),
        (r"(?:\A|\n)user: ", r"(?=\n(?:assistant|tool|user|system): )"),
    )
]
_MARKER = re.compile(r"<[|｜][^<>\s]+[|｜]>|</s>|<eos>")


def user_turn(prompt: str, system_prompt: str | None = None) -> str:
    """The last turn of the user, or the whole prompt, less the system prompt, if no turn can be told."""
    for pattern in _TURNS:
        if turns := [turn for turn in map(str.strip, pattern.findall(prompt)) if turn]:
            return turns[-1]
    # In any other template, the user's turn is the last text that one of its markers ends.
    if turns := [turn for turn in map(str.strip, _MARKER.split(prompt)[:-1]) if turn]:
        return turns[-1]
    if system_prompt and system_prompt in prompt:
        return prompt.partition(system_prompt)[2].strip() or prompt
    return prompt
