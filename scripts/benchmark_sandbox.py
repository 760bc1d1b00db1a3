"""Grade MBPP's own solutions and empty functions with `unit_tests`, and time it.

python scripts/benchmark_sandbox.py mbpp/*.jsonl
"""

import argparse
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from maxent_grpo.rewards import unit_tests_reward


def main() -> None:
    parser = argparse.ArgumentParser(description="Grade MBPP's own solutions and empty functions, and time it.")
    parser.add_argument("files", nargs="+", type=Path, help="MBPP as JSONL")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    rows = [json.loads(line) for file in args.files for line in file.read_text(encoding="utf-8").splitlines()]
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in ("test_list", "test_setup_code")}
    solutions = [row["code"] for row in rows]
    for label, programs in (("solutions", solutions), ("empty functions", list(map(emptied, solutions)))):
        clock, processor = time.perf_counter(), sum(os.times()[:4])
        paid = unit_tests_reward(programs, workers=args.workers, **columns).count(1)
        clock, processor = time.perf_counter() - clock, sum(os.times()[:4]) - processor
        speed = f"{len(rows) / clock:.1f} a second, {1000 * processor / len(rows):.0f} ms of processor time each"
        print(f"{label}: {paid} of {len(rows)} paid; {speed}")


def emptied(solution: str) -> str:
    """The solution with each of its functions defined again, to do nothing. Its classes stay, for the tests' sake."""
    names = re.findall(r"^def\s+(\w+)", solution, re.MULTILINE)
    return solution + "".join(f"\ndef {name}(*args, **kwargs): pass" for name in names)


if __name__ == "__main__":
    main()
