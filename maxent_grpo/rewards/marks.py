"""What a reward function says about itself."""

# TRL's graders, and users' copies of them, carry no mark.
_GRADER_NAMES = ("accuracy", "accuracy_reward", "reasoning_accuracy_reward")


def judges_correctness(function: object) -> bool:
    """Whether its value tells a right completion from a wrong one."""
    named = getattr(function, "func", function)  # inside a `functools.partial`
    return bool(getattr(function, "is_correctness", getattr(named, "__name__", None) in _GRADER_NAMES))
