"""The stages of subtype training, each with a title for display and a separate seed key."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class TrainingStage:
    """The training of one module."""

    title: str
    """Shown in progress reports and above training curves; it can be reworded freely."""
    seed_key: str
    """Seeds the stage and names its checkpoint. Changing it changes the trained weights."""
    is_resumable: bool = True
    """False for a user's module, whose code is not part of the checkpoint's key."""

    @classmethod
    def from_expert(cls, expert_name: str, member_number: int) -> Self:
        """Return the stage that trains an expert of one ensemble member."""
        return cls(
            title=f"Training the {expert_name} expert, network {member_number}",
            seed_key=f"Training the {expert_name} expert, member {member_number}",
        )

    @classmethod
    def from_fusion(cls, method: str, member_number: int, half_number: int | None = None) -> Self:
        """Return the stage that trains a member's fusion, or its gate on half the slides."""
        title = f"Training the {method} fusion, network {member_number}"
        seed_key = f"Training the {method} fusion, member {member_number}"
        if half_number:
            title += f", half {half_number}"
            seed_key += f", half {half_number}"
        return cls(title, seed_key)

    @classmethod
    def from_backbone(cls, architecture: str) -> Self:
        """Return the stage that fine-tunes a backbone."""
        return cls(title=f"Fine-tuning {architecture}", seed_key=f"Fine-tuning {architecture}")
