"""`maxent-grpo push`: publish a saved run without training again."""

import argparse
from pathlib import Path

from maxent_grpo.errors import UserError
from maxent_grpo.hub.card import write_card
from maxent_grpo.hub.files import model_files
from maxent_grpo.hub.repository import Repository
from maxent_grpo.runs.reading import load_run


def run(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    files = model_files(args.run_dir)
    if not files:
        raise UserError(
            f"{args.run_dir} holds no saved model or adapter. Give the output_dir of a finished run, "
            "or resume the run until it finishes."
        )
    saved = load_run(args.run_dir)
    private = saved.options.get("hub_private_repo")
    repository = Repository(
        repo_id=args.hub_model_id or saved.options.get("hub_model_id") or saved.name,
        revision=args.hub_revision or saved.options.get("hub_revision"),
        private=private if args.hub_private_repo is None else args.hub_private_repo == "true",
    ).open()
    if "method" in saved.state and not (args.run_dir / "README.md").exists():
        write_card(
            args.run_dir,
            method=saved.state["method"],
            options=saved.options,
            model_name=repository.repo_id.split("/")[-1],
            base_model=saved.options.get("model_name_or_path"),
            adapter="adapter_config.json" in files,
        )
    commit = repository.publish(args.run_dir, "End of training")
    print(f"Pushed {args.run_dir} to {repository.repo_id}: {commit.commit_url}")
    return 0


def _parser() -> argparse.ArgumentParser:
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
    return parser
