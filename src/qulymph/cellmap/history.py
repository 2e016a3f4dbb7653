"""The undo and redo stacks of one page of the cell map."""

import uuid
from dataclasses import dataclass, field

from qulymph.cellmap.sample import MapSample
from qulymph.storage.corrections import CorrectionStore


@dataclass(frozen=True)
class Labelling:
    """One class given to some cells of a `MapSample`; the unit of undo."""

    cell_indices: list[int]
    class_name: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The `object_id` of its corrections."""


class PageHistory:
    """Stores and withdraws one page's labellings. A stack changes only after the store has.

    Undo and redo name their labelling, so a repeated request does not affect the next one.
    """

    def __init__(self, sample: MapSample) -> None:
        self._sample = sample
        self.undo_stack: list[Labelling] = []
        self.redo_stack: list[Labelling] = []

    def add_labelling(self, store: CorrectionStore, labelling: Labelling) -> None:
        """Store `labelling`, and clear the redo stack."""
        self._store_labelling(store, labelling)
        self.redo_stack.clear()

    def undo_labelling(self, store: CorrectionStore, labelling_id: str) -> None:
        """Withdraw the top of the undo stack, if it has `labelling_id`. Earlier labels return."""
        if self.undo_stack and self.undo_stack[-1].id == labelling_id:
            store.withdraw(
                [item.id for item in store.list_active() if item.object_id == labelling_id]
            )
            self.redo_stack.append(self.undo_stack.pop())

    def redo_labelling(self, store: CorrectionStore, labelling_id: str) -> None:
        """Store the top of the redo stack again, if it has `labelling_id`."""
        if self.redo_stack and self.redo_stack[-1].id == labelling_id:
            self._store_labelling(store, self.redo_stack[-1])
            self.redo_stack.pop()

    def _store_labelling(self, store: CorrectionStore, labelling: Labelling) -> None:
        mask = self._sample.build_mask(labelling.cell_indices)
        # A label would restore a cell that the user has deleted since the page displayed it.
        mask &= [label is not None for label in self._sample.find_labels(store)]
        self._sample.store_labels(store, mask, labelling.class_name, labelling.id)
        self.undo_stack.append(labelling)
