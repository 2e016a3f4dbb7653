"""Whether corrections alone fix the graph expert, on synthetic slides.

    python benchmarks/noisy_cell_labels.py

The first cell classifier is trained on one random class per slide, so it learns stains and not
cells. The same cells then get their true classes. A classifier with one class would not do: the
synthetic diagnoses differ in their packing too, which a graph sees without types.
"""

import tempfile
from pathlib import Path

import numpy as np

import qulymph
from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES, generate_node_layout
from qulymph.data.synthetic.rendering import SYNTHETIC_MPP, render_node, save_slide
from qulymph.slides.slide import open_slide
from qulymph.storage.cache import compute_slide_identity
from qulymph.storage.corrections import Correction
from qulymph.storage.settings import load_corrections

TRAINING_COUNT = 15
TEST_COUNT = 24
SIZE_UM = 532
LABELS_PER_SLIDE = 40
CELL_TYPES = "RM", "CC", "LBC", "Other cell"


def count_correct(model, slides):
    """Return the number of `slides` that the graph expert of `model` classifies correctly."""
    pipeline = qulymph.Pipeline.load(model.folder, device="cpu")
    correct_count = 0
    for path, diagnosis, _ in slides:
        with open_slide(path) as slide:
            bag = pipeline.analyse_slide(slide).extract_bag()
        scores = pipeline.predict_subtype(bag).expert_scores["graph"]
        correct_count += model.metadata.classes[scores.argmax()] == diagnosis
    return correct_count


def main(directory):
    rng = np.random.default_rng(0)
    slides = []
    for index in range(TRAINING_COUNT + TEST_COUNT):
        node = generate_node_layout(
            diagnosis := SYNTHETIC_CLASSES[index % len(SYNTHETIC_CLASSES)], SIZE_UM, rng
        )
        save_slide(path := directory / f"{index}.tif", render_node(node, rng))
        slides.append((path, diagnosis, node))
    training_slides = slides[:TRAINING_COUNT]
    corrections = {"Random labels": [], "Corrected": []}
    rows = [f"{path.name},{diagnosis},{path.stem}" for path, diagnosis, _ in training_slides]
    (cohort := directory / "cohort.csv").write_text("\n".join(["file,diagnosis,case", *rows]))
    for path, _, node in training_slides:
        with open_slide(path) as slide:
            slide_reference = compute_slide_identity(slide), path.name
        random_label = rng.choice(CELL_TYPES).item()
        for cell in rng.choice(len(node.cell_types), LABELS_PER_SLIDE, replace=False):
            location = *slide_reference, *(node.centres_um[cell] / SYNTHETIC_MPP).tolist()
            corrections["Random labels"].append(Correction(*location, random_label, "point"))
            corrections["Corrected"].append(
                Correction(*location, CELL_TYPES[node.cell_types[cell]], "point")
            )
    for title, labels in corrections.items():
        load_corrections(directory).add(labels)
        model = qulymph.retrain(
            [path for path, *_ in training_slides], results=directory, cohort=cohort
        ).model
        correct_count = count_correct(model, slides[TRAINING_COUNT:])
        print(f"{title}: {correct_count} of {TEST_COUNT} (synthetic)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
