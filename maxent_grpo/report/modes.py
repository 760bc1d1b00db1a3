"""Each prompt's modes before and after training, with their shares, so that one sees which were lost."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from maxent_grpo.report.entrants import History, model_label
from maxent_grpo.report.groups import shown_prompt, taking_turns
from maxent_grpo.report.scores import Prompt, Scores, prompt_key

MAX_PROMPTS = 120  # on the whole page
MAX_MODES = 24  # of one prompt
_LABEL_CHARACTERS = 160


@dataclass
class _Found:
    """What one evaluation found for a prompt, with all its copies."""

    samples: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)


def modes_view(history: History, limit: int) -> dict[str, Any] | None:
    """The prompts that lost most, and totals over all. None if no prompt has two modes, or none are recorded."""
    before, after = _found(history.start), _found(history.end)
    if not any(len(found.counts) > 1 for found in (*before.values(), *after.values())):
        return None
    matched = bool(before) and _labels_carry_over(history)
    cards: list[dict[str, Any]] = [
        _card(prompt, before.get(prompt, _Found()), found, matched) | shown_prompt(prompt.text, history.run)
        for prompt, found in after.items()
        if found.counts or before.get(prompt, _Found()).counts
    ]
    by_benchmark = defaultdict(list)
    for card in sorted(cards, key=lambda card: (-card["fates"]["lost"], -card["fewer"], -card["total"])):
        by_benchmark[card["benchmark"]].append(card)
    run = history.run
    return {
        "name": run.name,
        "before": history.start and model_label(run, history.start.step),
        "after": model_label(run, history.end.step, is_alone=history.start is None),
        "matched": matched,
        "fates": sum((card["fates"] for card in cards), Counter[str]()),
        "counts": [sum(len(found.counts) for found in side.values()) for side in (before, after)],
        "total": len(cards),
        "prompts": taking_turns(by_benchmark.values())[:limit],
    }


def _labels_carry_over(history: History) -> bool:
    """A rule that clusters each group by itself may give one mode another label in the next evaluation."""
    return all(
        scores and scores.saved and scores.saved.header().get("modes_keyed", True)
        for scores in (history.start, history.end)
    )


def _found(scores: Scores | None) -> dict[Prompt, _Found]:
    prompts: dict[Prompt, _Found] = defaultdict(_Found)
    seen: Counter[Prompt] = Counter()
    if scores is None or scores.saved is None:
        return prompts
    for entry in scores.saved.entries():
        found = prompts[prompt_key(entry, scores.conditions, seen)]
        found.samples += entry["samples"]
        for completion in entry.get("completions", ()):
            if completion.get("mode") is not None:
                found.counts[str(completion["mode"])] += 1
                found.examples.setdefault(str(completion["mode"]), completion["text"][-_LABEL_CHARACTERS:])
    return prompts


def _card(prompt: Prompt, before: _Found, after: _Found, matched: bool) -> dict[str, Any]:
    labels = sorted(before.counts | after.counts, key=lambda label: (-before.counts[label], -after.counts[label]))
    fates = {label: _fate(before.counts[label], after.counts[label]) if matched else "" for label in labels}
    modes = [
        {
            "label": label[:_LABEL_CHARACTERS],
            "example": before.examples.get(label) or after.examples.get(label),
            "counts": [before.counts[label], after.counts[label]],
            "fate": fates[label],
        }
        for label in labels[:MAX_MODES]
    ]
    return {
        "benchmark": prompt.benchmark,
        "samples": [before.samples, after.samples],
        "successes": [before.counts.total(), after.counts.total()],
        "fates": Counter(fates.values()),
        "fewer": len(before.counts) - len(after.counts),
        "total": len(labels),
        "modes": modes,
    }


def _fate(before: int, after: int) -> str:
    return "kept" if before and after else "lost" if before else "new"
