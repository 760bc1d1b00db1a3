"""The reward `modebench`: the prompts, checker and modes of ModeBench (d'Aliberti et al. 2026), from its package."""

import json
import logging
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from maxent_grpo.errors import UserError
from maxent_grpo.tasks.puzzles import Row, task_reward

logger = logging.getLogger(__name__)

_JUDGED = ("correct", "incorrect", "malformed")


def messages(problem: str, domain: str, answer: Any, level: int) -> list[dict[str, str]]:
    """The benchmark's conversation for one row.

    Raises:
        ValueError: the checker cannot use the row.
    """
    reference = _as_json(answer)
    if (trial := _grade(level, domain, reference, ""))["status"] not in _JUDGED:
        raise ValueError(trial["detail"])
    return _api().make_prompt(_task(level, domain, reference, problem))


def _answer_key(text: str, row: Row) -> str | None:
    return _grade(row.get("modebench_level") or 1, row["modebench_task"], _as_json(row["answer"]), text)[
        "canonical_key"
    ]


@task_reward(answer_key=_answer_key)
def modebench_reward(
    completions: list[Any],
    answer: list[Any],
    modebench_task: list[str | None],
    modebench_level: list[int | None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """1.0 where the checker verifies the reply. None where it broke off, which ModeBench does not count as wrong."""
    rewards: list[float | None] = []
    levels = modebench_level or [None] * len(completions)
    for reply, reference, domain, level in zip(completions, answer, modebench_task, levels, strict=True):
        result = _grade(level or 1, domain, _as_json(reference), reply) if domain else None
        if result and result["status"] == "invalid_reference":
            raise UserError(f"modebench: the checker cannot use a row's answer ({result['detail']}).")
        if result and result["status"] not in _JUDGED:
            _warn_once(result["status"])
        rewards.append(float(result["verified"]) if result and result["status"] in _JUDGED else None)
    return rewards


@lru_cache(maxsize=8192)  # A group repeats its replies, and a success is asked about again for its mode.
def _grade(level: int, domain: str, reference: str, reply: str) -> dict[str, Any]:
    return _api().grade(_task(level, domain, reference), reply)


def _task(level: int, domain: str, reference: str, problem: str = "") -> Any:
    if not isinstance(answer := json.loads(reference), dict):
        raise ValueError("its answer must be a JSON object")
    return _api().Task(id="", level=level, domain=domain, problem=problem, answer=answer)


def _as_json(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer)


@cache
def _warn_once(status: str) -> None:
    logger.warning(f"modebench: the checker ended with {status} on a reply. Such replies are left unscored.")


@cache
def _api() -> Any:
    try:
        return import_module("modebench.api")
    except ImportError as error:
        raise UserError(
            f"reward_funcs: modebench cannot be imported ({error}). Run: pip install 'maxent-grpo[modebench]', "
            "with Python 3.11 or 3.12."
        ) from None
