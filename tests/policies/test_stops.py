"""The boxed stop reads a row once, and ends it where reading the whole text at every token would."""

import random

import pytest
import torch
import transformers

from maxent_grpo.policies.box_stop import BoxStop
from maxent_grpo.policies.stops import AnyStop, Stop
from maxent_grpo.rewards.boxes import first_box_end
from tests.support import encode, tiny_tokenizer

PARTS = ["\\boxed{", "\\fbox {", "\\boxed", "{", "}", "}", "}}", "}\\", "\\{", "\\}", "\\\\", " ", "x", "é∫", "$}"]


@pytest.mark.parametrize("name", ["characters", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_it_ends_where_the_whole_text_first_holds_a_box(name):
    tokenizer = tiny_tokenizer() if name == "characters" else transformers.AutoTokenizer.from_pretrained(name)
    stop, rng, stopped = BoxStop(tokenizer), random.Random(0), 0
    for _ in range(400):
        ids = tokenizer.encode("".join(rng.choices(PARTS, k=14)))
        texts = [tokenizer.decode(ids[:count], skip_special_tokens=True) for count in range(len(ids) + 1)]
        end = next((count for count, text in enumerate(texts) if first_box_end(text) is not None), None)
        assert stop.length(ids) == (end or len(ids)), texts[-1]
        assert stop.ends(ids[:end]) == (end is not None)
        stopped += end is not None
    assert 100 < stopped < 300


def test_a_long_row_is_decoded_about_once():
    tokenizer, decoded = tiny_tokenizer(), []
    decode = tokenizer.decode
    tokenizer.decode = lambda ids, **options: decoded.append(len(ids)) or decode(ids, **options)
    ids = encode("\\boxed{" + "\\frac{1}{2}+" * 1400 + "} and more")
    assert BoxStop(tokenizer).length(ids) == len(ids) - len(" and more")
    assert sum(decoded) < 1.2 * len(ids)


class AtLetter(Stop):
    def watch(self):
        return lambda token: token == encode("z")[0]


def test_the_first_of_several_stops_ends_the_row():
    stop = AnyStop(AtLetter(), BoxStop(tiny_tokenizer()))
    assert [stop.length(encode(text)) for text in ("az\\boxed{1}", "\\boxed{1}z", "ab")] == [2, 9, 2]
    assert [stop.ends(encode(text)) for text in ("az", "za", "")] == [True, False, False]


def test_generate_may_reorder_its_rows_as_beam_search_does():
    criteria, rows = BoxStop(tiny_tokenizer()).criteria(), torch.tensor([encode("}:\\boxed{1}"), encode("}:abcdefgh}")])
    assert not any(criteria(rows[:, :end], None).any() for end in range(3, rows.size(1)))
    assert criteria(rows.flip(0), None).tolist() == [False, True]
