"""`maxent-grpo export`: a plain transformers model, with any adapter merged in."""

import argparse
from pathlib import Path


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="maxent-grpo export",
        description="Write a run's model and tokenizer as a folder that transformers or vLLM loads without this "
        "package or PEFT. An adapter is merged into its base.",
    )
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the output_dir of a run, or a checkpoint in it")
    parser.add_argument("--output_dir", "--output-dir", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: that of a whole model, and float32 for a merged adapter, whose small changes 16 bits may lose",
    )
    args = parser.parse_args(argv)
    from maxent_grpo.experiments.exporting import export_model  # only now, so that help does not wait for torch

    export_model(args.run_dir.expanduser(), args.output_dir.expanduser(), args.dtype)
    print(f"Model: {args.output_dir}")
    return 0
