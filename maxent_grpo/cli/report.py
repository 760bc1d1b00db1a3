"""`maxent-grpo report`: a run, or several compared, as one self-contained page or as a table."""

import argparse
from pathlib import Path

from maxent_grpo.report.report import write_report


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="maxent-grpo report",
        description="Write one HTML page that needs no network: the verdict, the curves, pass@k and the groups of "
        "completions. Further runs are overlaid and compared with the first. Runs need not be finished.",
    )
    parser.add_argument("run_dirs", nargs="+", type=Path, metavar="RUN_DIR", help="the output_dir of train or compare")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="default: report.html in the first RUN_DIR. With the ending .json, .csv, .md or .tex, the figures instead",
    )
    parser.add_argument("--metric", help="the one that decides, such as pass@8; default: the runs' verdict_metric")
    args = parser.parse_intermixed_args(argv)
    print(write_report(args.run_dirs, args.output, args.metric))
    return 0
