"""TRL's own GRPO, bit for bit. Only reporting is added."""

from maxent_grpo.objectives.base import Objective


class Native(Objective):
    title = "TRL's GRPO"
    is_native = True
