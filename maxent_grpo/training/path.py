"""How this run samples and scores."""

from dataclasses import dataclass

from maxent_grpo.policies.base import Policy


@dataclass(frozen=True)
class Vocabulary:
    """`size` is V: the smaller of the tokenizer's size and the model's `output_size`."""

    size: int
    output_size: int
    is_masked: bool

    @property
    def masked_size(self) -> int | None:
        """The number of columns that are kept, or None if all are."""
        return self.size if self.is_masked and self.size < self.output_size else None


@dataclass
class FastPath:
    """It is chosen again when the user patches the trainer or the model.

    Attributes:
        policy: ours, or None where TRL samples and scores.
        owns_loss: false when a subclass has a say in the loss, which then sees TRL's micro-batches with every row.
        shares_work: whether micro-batches may be joined, and rows without a gradient be skipped.
    """

    policy: Policy | None = None
    owns_loss: bool = True
    shares_work: bool = False
