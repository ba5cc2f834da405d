"""The record of one training run."""

from dataclasses import dataclass, field


@dataclass
class History:
    """Mean loss per epoch, without penalties. `valid_loss` is empty without a validation set.

    `best_epoch` indexes these lists, and is the epoch whose parameters the model holds.
    """

    train_loss: list[float] = field(default_factory=list)
    valid_loss: list[float] = field(default_factory=list)
    best_epoch: int = -1
