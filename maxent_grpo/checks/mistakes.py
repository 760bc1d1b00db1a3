"""Once a recipe has a mistake, find its others too, so that one round of edits mends it."""

import warnings
from dataclasses import replace

from maxent_grpo.checks.preflight import faults_in_reach
from maxent_grpo.checks.settings import build_settings
from maxent_grpo.errors import UserError
from maxent_grpo.recipe import schema
from maxent_grpo.recipe.reading import Recipe, words_of


def all_mistakes(recipe: Recipe, to_run: bool, processes: int | None) -> list[str]:
    """Each validator stops at its first complaint, so the options that it names are set aside and it is asked again.

    A later complaint that names an option set aside may only follow from that, and is left out.
    """
    found = [message for messages in recipe.mistakes.values() for message in messages]
    misspelt = [near for key in recipe.mistakes for near in schema.nearest_keys(key) if near not in recipe.values]
    set_aside = {*recipe.mistakes, *misspelt}
    rest = replace(recipe, values={key: value for key, value in recipe.values.items() if key not in set_aside})

    def note(message: str) -> None:
        if set_aside.isdisjoint(_subjects(message, recipe, set_aside)):
            found.append(recipe.located(message))

    while True:
        try:
            with warnings.catch_warnings(action="ignore"):
                settings = build_settings(rest, to_run, processes)
        except UserError as error:
            note(str(error))
            if not (named := _subjects(str(error), rest, set())):
                return found
            set_aside.update(named)
            rest = replace(rest, values={key: value for key, value in rest.values.items() if key not in named})
        else:
            for fault in faults_in_reach(settings):
                note(fault)
            return found


def _subjects(message: str, recipe: Recipe, others: set[str]) -> list[str]:
    """The options that a message is about: the one before its colon, else all that it names."""
    named = [word for word in words_of(message) if word in recipe.values or word in others]
    head = message.partition(":")[0]
    return [head] if head in named else named
