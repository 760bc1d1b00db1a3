"""Publish a saved run without training again."""

from pathlib import Path

from huggingface_hub import CommitInfo

from maxent_grpo.errors import UserError
from maxent_grpo.hub.card import write_saved_card
from maxent_grpo.hub.repository import Repository
from maxent_grpo.runs.model_files import model_files
from maxent_grpo.runs.reading import load_run


def push_run(run_dir: Path, repo_id: str | None, revision: str | None, private: bool | None) -> CommitInfo:
    """What is None is taken from the run's recipe."""
    if not model_files(run_dir):
        raise UserError(
            f"{run_dir} holds no saved model or adapter. Give the output_dir of a finished run, "
            "or resume the run until it finishes."
        )
    saved = load_run(run_dir)
    repository = Repository(
        repo_id=repo_id or saved.options.get("hub_model_id") or saved.name,
        revision=revision or saved.options.get("hub_revision"),
        private=saved.options.get("hub_private_repo") if private is None else private,
    ).open()
    if "method" in saved.state and not (run_dir / "README.md").exists():
        write_saved_card(run_dir, repository.repo_id.split("/")[-1])
    return repository.publish(run_dir, "End of training")
