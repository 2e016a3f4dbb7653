"""The compartment model: the shipped classifier, and stages trained on corrected areas."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from qulymph.compartments.classes import DEFAULT_CLASSES, CompartmentClass, extend_classes
from qulymph.compartments.features import Features
from qulymph.compartments.heads import CustomHead, DefaultHead, Head, select_head
from qulymph.compartments.network import FloatArray, Network
from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest

SHIPPED_WEIGHTS = Path(__file__).with_name("compartments.safetensors")
_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Stage[T: Head]:
    """The classifiers of `classes`, for grids with different numbers of channels."""

    classes: tuple[CompartmentClass, ...]
    heads: tuple[T, ...]
    """In order of preference. The last one accepts any grid."""


def serialise_stages(stages: Sequence[Stage[Any]]) -> bytes:
    """Return `stages` in the safetensors format. Field names of heads are stored names."""
    tensors: dict[str, NDArray[Any]] = {}
    for stage_index, stage in enumerate(stages):
        for head_index, head in enumerate(stage.heads):
            arrays = {field.name: getattr(head, field.name) for field in fields(head)}
            arrays.update(arrays.pop("network")._asdict())
            for name, array in arrays.items():
                tensors[f"{stage_index}.{head_index}.{name}"] = np.ascontiguousarray(array)
    descriptions = [{"classes": stage.classes, "head_count": len(stage.heads)} for stage in stages]
    description = json.dumps({"format": _FORMAT_VERSION, "stages": descriptions})
    return save({**tensors, "description": np.frombuffer(description.encode(), np.uint8)})


def _read_head[T: Head](head_type: type[T], tensors: Mapping[str, Any], prefix: str) -> T:
    network = Network(*(tensors[f"{prefix}.{name}"] for name in Network._fields))
    names = [field.name for field in fields(head_type) if field.name != "network"]
    return head_type(network=network, **{name: tensors[f"{prefix}.{name}"] for name in names})


def _deserialise_stages[T: Head](data: bytes, head_type: type[T]) -> tuple[Stage[T], ...]:
    try:
        tensors = load(data)
        description = json.loads(tensors["description"].tobytes())
        if description["format"] > _FORMAT_VERSION:
            raise QulymphError(
                "The compartment model was made by a newer qulymph; upgrade qulymph to use it."
            )
        return tuple(
            Stage(
                tuple(CompartmentClass(name, tuple(colour)) for name, colour in stage["classes"]),
                tuple(
                    _read_head(head_type, tensors, f"{stage_index}.{head_index}")
                    for head_index in range(stage["head_count"])
                ),
            )
            for stage_index, stage in enumerate(description["stages"])
        )
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise QulymphError(
            f"The compartment model is damaged ({error}); retrain, or restore it from a backup."
        ) from error


@cache
def _load_shipped_stage() -> Stage[DefaultHead]:
    (stage,) = _deserialise_stages(SHIPPED_WEIGHTS.read_bytes(), DefaultHead)
    return stage


@dataclass(frozen=True, eq=False)
class CompartmentModel:
    """The default classifier, overridden by each stage for the squares similar to its examples."""

    stages: tuple[Stage[CustomHead], ...] = ()
    default_override: Stage[DefaultHead] | None = None
    """Replaces the shipped classifier, for cross-validation. It is not serialised."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompartmentModel) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def default(self) -> Stage[DefaultHead]:
        """The classifier of DEFAULT_CLASSES."""
        return self.default_override or _load_shipped_stage()

    @property
    def is_custom(self) -> bool:
        """Whether the model was trained on a user's corrections."""
        return bool(self.stages)

    @cached_property
    def classes(self) -> tuple[CompartmentClass, ...]:
        """DEFAULT_CLASSES, followed by the user's classes."""
        custom_classes = [compartment for stage in self.stages for compartment in stage.classes]
        return extend_classes(DEFAULT_CLASSES, custom_classes)

    @cached_property
    def key(self) -> str:
        """A digest of all weights, including the default's."""
        return compute_digest(serialise_stages([self.default, *self.stages]))

    def predict(self, features: Features) -> FloatArray:
        """Return (N, len(classes)) probabilities."""
        names = [compartment.name for compartment in self.classes]
        probabilities = np.zeros((len(features), len(names)), np.float32)
        default_head = select_head(self.default.heads, features.shape[2])
        probabilities[:, : len(DEFAULT_CLASSES)] = default_head.predict(features)
        for stage in self.stages:
            head = select_head(stage.heads, features.shape[2])
            fractions = head.predict(features)
            sources = probabilities[:, : head.is_source.shape[1]]
            gains = fractions * (sources @ head.is_source.T)
            sources *= (1 - fractions @ head.is_source).clip(0)
            probabilities[:, [names.index(name) for name, _ in stage.classes]] += gains
        return probabilities

    def accepts_follicle(
        self, description: NDArray[np.float64], class_index: int, channel_count: int
    ) -> bool:
        """Return whether a candidate with this `description` is a follicle of `class_index`."""
        min_score = 0.0
        for stage in self.stages:
            head = select_head(stage.heads, channel_count)
            for compartment, score in zip(stage.classes, head.min_follicle_scores, strict=True):
                if compartment.name == self.classes[class_index].name:
                    min_score = min(min_score, float(score))
        default_head = select_head(self.default.heads, channel_count)
        return default_head.score_follicle(description) >= min_score

    def serialise(self) -> bytes:
        """Return the stages in the safetensors format."""
        return serialise_stages(self.stages)

    @classmethod
    def deserialise(cls, data: bytes) -> Self:
        """Restore a model from the result of `serialise`. Raises QulymphError if it is invalid."""
        return cls(_deserialise_stages(data, CustomHead))
