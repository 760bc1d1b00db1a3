"""The runs of a comparison: checking all of them first, and training each in a process of its own."""

import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from maxent_grpo.checks.preflight import prepare
from maxent_grpo.checks.settings import Settings, resolve
from maxent_grpo.errors import UserError
from maxent_grpo.recipe.reading import load_recipe
from maxent_grpo.runs import folder as run_folder
from maxent_grpo.runs.reading import read_options

# These may change between two starts of a comparison: they do not bear on what a run learns or scores.
_INCIDENTAL = {
    "disable_tqdm",
    "log_level",
    "output_dir",
    "report_to",
    "resume_from_checkpoint",
    "run_name",
    "save_steps",
    "save_strategy",
    "save_total_limit",
}
_CHANGES_SHOWN = 4
_STANDARD_ERROR = 2


@dataclass(frozen=True)
class Trial:
    """One recipe with one seed. `arguments` follow `maxent-grpo train`."""

    name: str
    seed: int
    folder: Path
    arguments: list[str]
    finished: bool

    @property
    def label(self) -> str:
        return f"{self.name}, seed {self.seed}"


def plan_trials(recipes: dict[str, Path], seeds: list[int], folder: Path, overrides: list[str]) -> list[Trial]:
    """Every run, validated. They go seed by seed, so that an interrupted comparison has whole pairs."""
    trials, checked = [], set()
    for seed in seeds:
        for name, path in recipes.items():
            output = folder / name / f"seed-{seed}"
            words = [*overrides, "--seed", str(seed), "--output_dir", str(output)]
            recipe = load_recipe(str(path), words)
            with recipe.named_in_errors():
                settings = resolve(recipe)
                _check_options(settings)
                _check_folder(output, settings)
                finished = run_folder.is_finished(output)
                if not finished and name not in checked:
                    _check_data(settings)
                    checked.add(name)
            trials.append(Trial(name, seed, output, [str(path), *words, *_how_to_start(output)], finished))
    return trials


def train(trial: Trial, environment: dict[str, str]) -> int:
    """Run the trial to its end, and return its exit status. On a signal, wait while it saves and stops."""
    command = [sys.executable, "-m", "maxent_grpo", "train", *trial.arguments]
    received = []
    with subprocess.Popen(command, env=environment, stdout=_STANDARD_ERROR) as process:

        def pass_on(number: int, frame: object) -> None:
            received.append(number)
            # As SIGTERM, because a terminal has sent its Ctrl-C there already, and a second one would not save.
            process.terminate()

        handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
        status = process.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        return 128 + received[0]
    return 128 - status if status < 0 else status


def _check_options(settings: Settings) -> None:
    config = settings.config
    if config.world_size > 1:
        raise UserError("compare starts each run itself, as one process. Run it without a launcher.")
    if config.push_to_hub:
        raise UserError(
            "push_to_hub: the runs of a comparison would overwrite each other on the Hub. Add --push_to_hub false, "
            "and publish the run that you choose with `maxent-grpo push`."
        )
    if isinstance(config.resume_from_checkpoint, str):
        raise UserError("resume_from_checkpoint: each run of a comparison resumes from its own checkpoints. Remove it.")


def _check_folder(folder: Path, settings: Settings) -> None:
    """Refuse to mix a run of other options into the comparison."""
    run_folder.check_writable(folder)
    if not run_folder.holds_training(folder):
        return
    recorded, wanted = read_options(folder / "recipe.yaml"), settings.to_recipe()
    remedy = "Choose another --output_dir, or delete that folder."
    if not recorded:
        raise UserError(f"{folder} holds a run whose options are not recorded. {remedy}")
    changes = [
        f"{key} was {recorded[key]!r} and is now {value!r}"
        for key, value in wanted.items()
        if key not in _INCIDENTAL and recorded.get(key, value) != value
    ]
    if changes:
        raise UserError(f"{folder} holds a run with other options: {'; '.join(changes[:_CHANGES_SHOWN])}. {remedy}")


def _check_data(settings: Settings) -> None:
    if not prepare("train", settings).eval_sets:
        raise UserError("There is no evaluation set to compare on. Set eval_dataset_name or eval_dataset_split.")


def _how_to_start(folder: Path) -> list[str]:
    if run_folder.holds_training(folder) and not run_folder.checkpoints(folder):
        return ["--resume_from_checkpoint", "null", "--overwrite"]
    return ["--resume_from_checkpoint", "true"]
