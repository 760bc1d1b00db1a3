"""The registry of objectives. Each says what it needs and gives weights, in a file of its own."""

from maxent_grpo.objectives.base import Objective
from maxent_grpo.objectives.entropy import EntropyMaxEnt
from maxent_grpo.objectives.entropy_bonus import EntropyBonus
from maxent_grpo.objectives.listwise import ListwiseMaxEnt
from maxent_grpo.objectives.native import Native

OBJECTIVES: dict[str, type[Objective]] = {
    "grpo_native": Native,
    "grpo": Objective,
    "grpo_entropy_bonus": EntropyBonus,
    "maxent_entropy": EntropyMaxEnt,
    "maxent_listwise": ListwiseMaxEnt,
}
