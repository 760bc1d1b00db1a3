"""Run under an earlier release, with that release's own tests on the path: leave its files in the current folder."""

import shutil
from pathlib import Path

import tests.conftest  # noqa: F401 (its settings hold here too)
from maxent_grpo.cli.main import main
from tests.resumable import CYCLES, resumable

# Step 5 is in the middle of a generation cycle, so its checkpoint holds a half-used batch.
for adapter in (False, True):
    resumable(Path(f"python-{adapter}"), adapter, **CYCLES | {"max_steps": 8, "save_steps": 5}).train()
assert main(["train", "recipe.yaml"]) == 0
shutil.copytree("run", "finished")
