"""The models that segment, embed and classify cells."""

from dataclasses import dataclass, field

from qulymph.cells.classifier import CellClassifier
from qulymph.cells.segmenters.base import Segmenter
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.features.encoders.encoder import Encoder
from qulymph.filesystem import compute_digest


@dataclass(frozen=True)
class CellModels:
    """A cell classifier with the models that compute its inputs; they are saved as one unit."""

    segmenter: Segmenter = field(default_factory=UnetSegmenter)
    cell_classifier: CellClassifier = field(default_factory=CellClassifier)
    encoder: Encoder | None = None
    """If set, its embedding of each cell replaces the segmenter's features."""

    @property
    def key(self) -> str:
        """A digest of the three models, which determine the cells and their predicted types."""
        descriptions, tensors = self.cell_classifier.serialise()
        return compute_digest(
            self.segmenter.cache_key,
            self.encoder.key if self.encoder else None,
            self.cell_classifier.rules.value,
            descriptions,
            {name: tensor.tobytes() for name, tensor in tensors.items()},
        )
