"""Whatever the file holds, the reader gives the written values or a user's error."""

import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from maxent_grpo.errors import UserError
from maxent_grpo.recipe.legacy import RENAMED
from maxent_grpo.recipe.reading import load_recipe
from maxent_grpo.recipe.schema import TYPES

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)

PIECES = [
    *"[]{}:,-&*!|>'\"#\\~\t\n \0",
    ": ",
    "\n  ",
    "<<",
    "---",
    "null",
    "no",
    "1e-6",
    ".nan",
    "-1",
    "a",
    "\\U",
    "ffff",
]
fragments = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
keys = st.sampled_from(sorted([*TYPES, *RENAMED, "extends"]))
numbers = st.floats(allow_nan=False, allow_infinity=False)
# A YAML writer leaves None unquoted, and the reader takes that for null.
words = st.text(max_size=20).filter(lambda text: text != "None")
options = st.fixed_dictionaries(
    {},
    optional={
        "learning_rate": numbers,
        "max_steps": st.integers(),
        "use_peft": st.booleans(),
        "epsilon_high": st.none() | numbers,
        "reward_weights": st.lists(numbers, max_size=3),
        "system_prompt": words,
        "lora_target_modules": st.lists(words, max_size=3),
        "generation_kwargs": st.dictionaries(st.sampled_from("abc"), st.integers() | numbers | st.booleans()),
    },
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "r.yaml"

    def read(data, *overrides):
        path.write_bytes(data)
        return load_recipe(str(path), list(overrides)).values

    return read


@seeded
@given(st.binary(max_size=60) | st.lists(st.tuples(keys, fragments).map(": ".join), max_size=2).map("\n".join))
def test_any_file_is_read_or_refused(read, content):
    with suppress(UserError):
        read(content if isinstance(content, bytes) else content.encode())


@seeded
@given(keys, st.lists(fragments, max_size=2))
def test_any_override_is_read_or_refused(read, key, values):
    with suppress(UserError):
        read(b"", f"--{key}", *values)


@seeded
@given(options, st.sampled_from([yaml.safe_dump, json.dumps]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_a_yaml_or_json_writer_wrote_is_read_back(read, values, dump, encoding):
    assert read(dump(values).replace("\n", "\r\n").encode(encoding)) == values


@seeded
@given(numbers, st.sampled_from(["{!r}", "{:.17e}", "{:.17E}", "{:+.17g}"]))
def test_a_number_means_the_same_in_a_file_and_on_the_command_line(read, number, spelling):
    text = spelling.format(number)
    assert read(f"beta: {text}".encode()) == read(b"", "--beta", text) == {"beta": number}
