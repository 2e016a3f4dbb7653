"""Refits a workspace's compartment model to its area corrections."""

import logging

from qulymph.compartments.training import collect_examples, fit_compartment_model
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress
from qulymph.storage.models import CustomCompartments
from qulymph.workspace.base import Workspace
from qulymph.workspace.slide import iterate_analyses

_FITTING_STAGE = "Learning the compartments"
logger = logging.getLogger(__name__)


def update_compartments(
    workspace: Workspace, pipeline: Pipeline, previous: CustomCompartments, progress: Progress
) -> CustomCompartments:
    """Return the compartment model for the workspace's active area corrections.

    It replaces the part of `previous` that this workspace taught. A part that another workspace
    taught becomes its base.
    """
    store = workspace.corrections
    assert store
    is_own = previous.correction_id in store
    areas = store.list_active_areas()
    if not areas:
        return CustomCompartments(previous.base, previous.base) if is_own else previous
    base = previous.base if is_own else previous.model
    examples_by_identity = {}
    area_count = 0
    for _, analysis in iterate_analyses(workspace.analysed_slides, pipeline, store, progress):
        identity = analysis.slide_identity
        if analysis.area_corrections and analysis.tiles and identity not in examples_by_identity:
            examples_by_identity[identity] = collect_examples(
                analysis.cell_grid, analysis.area_corrections
            )
            area_count += len(analysis.area_corrections)
    if not examples_by_identity:
        logger.warning("No area correction is on these analysed slides, so none was learned.")
        return previous
    progress(_FITTING_STAGE, 0, 1)
    examples = [examples_by_identity[identity] for identity in sorted(examples_by_identity)]
    model = fit_compartment_model(examples, base)
    progress(_FITTING_STAGE, 1, 1)
    if model.key == base.key:
        logger.warning("The corrected areas have too few cells to learn from.")
        return CustomCompartments(base, base)
    return CustomCompartments(model, base, areas[0].id, area_count)
