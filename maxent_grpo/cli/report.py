"""`maxent-grpo report`: one self-contained HTML page for a run, or comparing runs."""

import argparse
from pathlib import Path

from maxent_grpo.report.report import write_report


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="maxent-grpo report",
        description="Write one HTML page that needs no network: the verdict, the curves, pass@k and the groups of "
        "completions. Further runs are overlaid and compared with the first. Runs need not be finished.",
    )
    parser.add_argument("run_dirs", nargs="+", type=Path, metavar="RUN_DIR", help="the output_dir of a run")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: report.html in the first RUN_DIR")
    args = parser.parse_intermixed_args(argv)
    print(write_report(args.run_dirs, args.output))
    return 0
