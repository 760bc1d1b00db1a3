"""Hand a reward function only the rows that are its own, and give None for the others."""

from collections.abc import Mapping
from typing import Any

# A column that lists, for each row, the reward functions that leave it alone.
SKIP_COLUMN = "skip_rewards"


class OwnRows:
    """The part of one batch that the function `name` is to pay, with the arguments for that part."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        skipped = arguments.get(SKIP_COLUMN) or []
        self._size = len(skipped)
        self.rows = [row for row, names in enumerate(skipped) if name not in (names or ())]
        self.is_whole = len(self.rows) == self._size
        self.is_called = self.is_whole or bool(self.rows)
        self.arguments = dict(arguments)
        if self.is_whole:
            return
        for key, values in arguments.items():
            if isinstance(values, list) and len(values) == self._size:
                self.arguments[key] = [values[row] for row in self.rows]
        if log_extra := arguments.get("log_extra"):
            self.arguments["log_extra"] = lambda column, values: log_extra(column, self.spread(list(values)))

    def spread(self, values: list[Any]) -> list[Any]:
        """One value for each row of the batch, from one for each of the function's own."""
        by_row = dict(zip(self.rows, values, strict=True))
        return [by_row.get(row) for row in range(self._size)]
