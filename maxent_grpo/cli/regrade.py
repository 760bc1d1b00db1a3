"""`maxent-grpo regrade`: grade a run's saved evaluation samples again, without its model."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from maxent_grpo.cli.summary import summarise
from maxent_grpo.report.report import write_report


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="maxent-grpo regrade",
        usage="%(prog)s RUN_DIR --output_dir DIR [--eval_reward_funcs F...] [--mode_key KEY] [--key value ...]",
        description="Grade the samples of a run's saved evaluations again, with other rewards, or another rule for "
        "successes or modes. No weights are needed, and the run stays as it is.",
        allow_abbrev=False,
    )
    parser.add_argument("--output_dir", "--output-dir", type=Path, required=True, metavar="DIR", help="a new folder")
    args, words = parser.parse_known_args(argv)
    if not words or words[0].startswith("-"):
        parser.error("name a RUN_DIR, before any --key value")
    folder = args.output_dir.expanduser()
    with redirect_stdout(sys.stderr):  # libraries and the user's own code may print
        from maxent_grpo.experiments.regrading import regrade  # only now, so that help does not wait for torch

        regrade(Path(words[0]).expanduser(), folder, words[1:])
    print(f"\n{summarise(folder)}\n\nResults: {folder}\nReport:  {write_report([folder])}")
    return 0
