"""The trainer's changing values, for the collaborators that must not hold the trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import trl
from torch import Tensor, nn
from trl.trainer.utils import is_async_callable

from maxent_grpo.training.ports import Reward

if TYPE_CHECKING:

    class _BuiltConfig(trl.GRPOConfig):
        """These may be given as JSON text, which construction has parsed."""

        model_init_kwargs: dict[str, Any] | None
        gradient_checkpointing_kwargs: dict[str, Any] | None

    class TrlTrainer(trl.GRPOTrainer):
        """The attributes whose annotations do not hold for a built GRPO trainer."""

        args: _BuiltConfig
        chat_template_kwargs: dict[str, Any]
        eval_dataset: Any
        hub_model_id: Any
        optimizer: Any
        _logs: dict[str, Any]
        model: Any
        model_wrapped: Any
        ref_model: Any
        reward_funcs: list[Any]
        reward_processing_classes: list[Any]
        _buffered_inputs: Any
        _tokenizer: Any
else:
    TrlTrainer = trl.GRPOTrainer


def mode(trainer: TrlTrainer) -> str:
    return "train" if trainer.model.training else "eval"


@dataclass
class TrlLive:
    trainer: TrlTrainer
    current_recipe: Callable[[], dict[str, Any]]
    first_prompt: int = 0

    @property
    def args(self) -> trl.GRPOConfig:
        return self.trainer.args

    @property
    def model(self) -> nn.Module:
        return self.trainer.model

    @property
    def training(self) -> bool:
        return self.trainer.model.training

    @property
    def step(self) -> int:
        return self.trainer.state.global_step

    @property
    def beta(self) -> float:
        return self.trainer.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self.trainer.beta = value

    @property
    def group_size(self) -> int:
        return (self.trainer.num_generations if self.training else self.trainer.num_generations_eval) or 1

    @property
    def rewards(self) -> list[Reward]:
        named = zip(self.trainer.reward_funcs, self.trainer.reward_func_names, strict=True)
        return [Reward(function, name, is_async_callable(function)) for function, name in named]

    @property
    def reward_weights(self) -> Tensor:
        return self.trainer.reward_weights

    @property
    def recipe(self) -> dict[str, Any]:
        return self.current_recipe()

    def log(self, figures: Mapping[str, float], *, replace: bool = False) -> None:
        for name, value in figures.items():
            values = self.trainer._metrics[mode(self.trainer)][name]  # TRL clears these at each log.
            values[-1 if replace else len(values) :] = [value]
