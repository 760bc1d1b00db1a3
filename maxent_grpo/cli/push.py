"""`maxent-grpo push`: publish a saved run without training again."""

import argparse
from pathlib import Path

from maxent_grpo.hub.push import push_run


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="maxent-grpo push",
        description="Publish a run's model or adapter, tokenizer, recipe and model card on the Hugging Face Hub. "
        "Options default to those in the run's recipe.yaml. The token comes from HF_TOKEN or `hf auth login`.",
    )
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the output_dir of a finished run")
    parser.add_argument("--hub_model_id", metavar="NAMESPACE/NAME", help="the repository; created if it is new")
    parser.add_argument("--hub_revision", metavar="BRANCH", help="the branch; created if it is new")
    parser.add_argument(
        "--hub_private_repo",
        nargs="?",
        const="true",
        type=str.lower,
        choices=["true", "false"],
        help="whether a new repository is private",
    )
    args = parser.parse_args(argv)
    private = {"true": True, "false": False}.get(args.hub_private_repo)
    commit = push_run(args.run_dir, args.hub_model_id, args.hub_revision, private)
    print(f"Pushed {args.run_dir} to {commit.repo_url.repo_id}: {commit.commit_url}")
    return 0
