"""Build trainer classes. Our hooks go *under* the user's class, so its `super()` calls reach them, then TRL."""

import functools
from typing import Any

import trl

from maxent_grpo.errors import UserError
from maxent_grpo.trl_adapter.trainer import MaxEntTrainer, ReportingTrainer


def build_custom_grpo_trainer(parent_cls: type) -> Any:
    """A subclass of `parent_cls`, which is `trl.GRPOTrainer` or extends it, that trains with our objectives."""
    return _with_hooks(parent_cls, MaxEntTrainer, "CustomGRPOTrainer")


def wrap_trl_trainer(trainer_cls: type) -> Any:
    """A subclass of `trainer_cls` with our metrics, evaluation and run files. Training is untouched."""
    return _with_hooks(trainer_cls, ReportingTrainer, trainer_cls.__name__)


@functools.cache
def _with_hooks(parent: type, hooks: type, name: str) -> type:
    if not (isinstance(parent, type) and issubclass(parent, trl.GRPOTrainer)):
        raise TypeError(f"Expected trl.GRPOTrainer or a subclass of it, not {parent!r}.")
    if issubclass(parent, hooks):
        return parent

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super(built, self).__init__(*args, **kwargs)
        if "options" not in vars(self):
            raise UserError(f"{parent.__name__}.__init__ must call super().__init__(), not its base class by name.")

    bases = (hooks,) if issubclass(hooks, parent) else (parent, hooks)
    members = {
        "__init__": functools.wraps(parent.__init__)(__init__),
        "__module__": __name__,
        "__doc__": parent.__doc__,
    }
    built: Any = type(name, bases, members)
    return built


GRPOTrainer = build_custom_grpo_trainer(trl.GRPOTrainer)
