"""Validation of the cell types for which a user requests proposed regions."""

from collections.abc import Sequence

from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.storage.corrections import CorrectionStore, collect_cell_types


def resolve_region_types(
    requested_names: Sequence[str], pipeline: Pipeline, store: CorrectionStore | None
) -> tuple[str, ...]:
    """Return the exact name of each requested type, which may omit " (by shape)" and ignore case.

    Raises `QulymphError` for a name that neither the cell classifier nor a label in `store` has.
    """
    if isinstance(requested_names, str):
        requested_names = [requested_names]
    if not requested_names:
        return ()
    labels = store.list_active() if store else []
    cell_types = collect_cell_types(labels, pipeline.cell_models.cell_classifier.cell_types)
    names = [cell_type.name for cell_type in cell_types]
    name_by_spelling = {name.removesuffix(" (by shape)").casefold(): name for name in names}
    name_by_spelling |= {name.casefold(): name for name in names}
    for name in requested_names:
        if name.casefold() not in name_by_spelling:
            raise QulymphError(
                f"There is no cell type '{name}' to propose regions for; choose from "
                f"{', '.join(names)}."
            )
    return tuple(dict.fromkeys(name_by_spelling[name.casefold()] for name in requested_names))
