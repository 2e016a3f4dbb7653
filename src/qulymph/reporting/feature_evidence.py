"""The features behind a call of the method `morphometry`, as records with a sentence each."""

import math

from qulymph.features.morphometry import list_feature_names
from qulymph.pipeline.pipeline import Pipeline
from qulymph.subtyping.feature_evidence import FeatureRecord
from qulymph.subtyping.prediction import SlidePrediction


def _format_value(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3) + 0:.3g}"


def _describe_feature(name: str, value: float, mean: float, term: float, subtype: str) -> str:
    name = name.replace("^2", "²")
    if math.isnan(value) or math.isnan(mean):
        location = "on this slide" if math.isnan(value) else "in the training slides"
        return f"{name} is undefined {location}, and has no effect."
    effect = "no effect"
    if round(term, 2):
        effect = f"{abs(term):.2f} {'for' if term > 0 else 'against'} {subtype}"
    return f"{name} is {_format_value(value)} (training mean {_format_value(mean)}): {effect}."


def describe_feature_evidence(
    pipeline: Pipeline, prediction: SlidePrediction
) -> list[FeatureRecord]:
    """Return a record for each feature, by descending contribution to the highest score.

    `prediction` must be from `pipeline`. The list is empty unless the method is `morphometry`.
    """
    if prediction.feature_evidence is None:
        return []
    classifier = (pipeline.graph_cell_models or pipeline.cell_models).cell_classifier
    names = list_feature_names([cell_type.name for cell_type in classifier.cell_types])
    top_index = int(prediction.scores.argmax())
    subtype = prediction.classes[top_index]
    columns = [column.tolist() for column in prediction.feature_evidence]
    records = [
        FeatureRecord(
            name=name,
            value=None if math.isnan(value) else round(value, 4),
            training_mean=None if math.isnan(mean) else round(mean, 4),
            contributions=dict(zip(prediction.classes, terms, strict=True)),
            sentence=_describe_feature(name, value, mean, terms[top_index], subtype),
        )
        for name, value, mean, terms in zip(names, *columns, strict=True)
    ]
    return sorted(records, key=lambda record: -record["contributions"][subtype])
