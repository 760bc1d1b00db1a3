"""The recipe keys that only the command line needs."""

from dataclasses import dataclass, field


@dataclass
class CommandOptions:
    """What a Python user would pass to the trainer as objects, and a recipe has to name."""

    reward_funcs: list[str] | None = field(
        default=None,
        metadata={
            "help": "Built-in names, `module:function`, `file.py:function` or a reward model's id. By default the "
            "built-in task's own reward, else `accuracy`, and none with `environment`."
        },
    )
    eval_reward_funcs: list[str] | None = field(
        default=None, metadata={"help": "The rewards of evaluation, if they are not `reward_funcs`."}
    )
    eval_reward_weights: list[float] | None = field(
        default=None, metadata={"help": "One weight for each of `eval_reward_funcs`; 1 by default."}
    )
    check_rewards: bool = field(
        default=True,
        metadata={
            "help": "Try the reward functions on a few of the data's own answers before the weights load. Turn it off "
            "for a function that is costly or keeps state."
        },
    )
    model_factory: str | None = field(
        default=None,
        metadata={
            "help": "With `policy_type: embeddings`, the `module:function` that builds the model. It is given those of "
            "`model_name_or_path`, `seed` and `peft_config` that its signature names."
        },
    )
    cosine_max_len: int | None = field(
        default=None, metadata={"help": "The length at which `cosine` levels off, if not the completion limit."}
    )
    cosine_min_value_wrong: float = field(default=-1.0, metadata={"help": "What `cosine` pays an empty wrong answer."})
    cosine_max_value_wrong: float = field(
        default=-0.5, metadata={"help": "What `cosine` pays a wrong answer of full length."}
    )
    cosine_min_value_correct: float = field(
        default=0.5, metadata={"help": "What `cosine` pays a right answer of full length."}
    )
    cosine_max_value_correct: float = field(
        default=1.0, metadata={"help": "What `cosine` pays the shortest right answer."}
    )
    repetition_n_grams: int = field(default=3, metadata={"help": "The n-gram size of `repetition_penalty`."})
    repetition_max_penalty: float = field(
        default=-1.0, metadata={"help": "What `repetition_penalty` pays a completion that only repeats."}
    )
    max_completion_len: int | None = field(
        default=None,
        metadata={"help": "The length at which `soft_overlong_punishment` reaches -1, if not `max_completion_length`."},
    )
    soft_punish_cache: int | None = field(
        default=None, metadata={"help": "How many tokens earlier that penalty begins. By default a fifth."}
    )
    wandb_project: str | None = field(
        default=None, metadata={"help": "Sets `WANDB_PROJECT`, and `project` unless that is given."}
    )
    wandb_entity: str | None = field(default=None, metadata={"help": "Sets `WANDB_ENTITY`."})
    wandb_run_group: str | None = field(default=None, metadata={"help": "Sets `WANDB_RUN_GROUP`."})
