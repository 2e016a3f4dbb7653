"""One handler for each request of the plugin."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import shapely

from qulymph.backend import protocol
from qulymph.backend.cohort_handlers import CohortHandler, describe_model
from qulymph.backend.workspace import PluginWorkspace, use_project_snapshot
from qulymph.cellmap.server import MapServer
from qulymph.cellmap.session import MapSession
from qulymph.cells.point_prompt import outline_nucleus
from qulymph.cells.rule_based import CellRules
from qulymph.commands.doctor import doctor
from qulymph.commands.retrain import (
    RetrainingConfig,
    RetrainingResult,
    restore_slides,
    retrain_model,
    revert_model,
)
from qulymph.commands.retraining_journal import RetrainingJournal
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.result import Result, SlidesFailed
from qulymph.progress import Progress
from qulymph.qupath.entries import get_analysed_plane
from qulymph.qupath.gateway import Message, SendCallback
from qulymph.reporting.cell_limit import write_area_cells
from qulymph.reporting.corrected_cells import describe_corrected_cells
from qulymph.slides.tiling import ANALYSIS_MPP
from qulymph.storage.corrections import DEFAULT_CLASSES, collect_cell_types
from qulymph.storage.identity import resolve_slide_identity
from qulymph.storage.models import open_model
from qulymph.storage.settings import (
    set_current_model,
)
from qulymph.subtyping.prediction import CaseResult
from qulymph.training.review_queue import select_review_positions
from qulymph.workspace.base import SlideTask
from qulymph.workspace.batch import annotate_slides
from qulymph.workspace.edits import withdraw_within
from qulymph.workspace.region_types import resolve_region_types
from qulymph.workspace.slide import WorkspaceSlide, iterate_analyses


class RequestHandler:
    """Executes requests. `send_callback` and `progress` reach the plugin while one is running."""

    def __init__(self, send_callback: SendCallback, progress: Progress) -> None:
        self._send_callback = send_callback
        self._progress = progress
        self._cohort_handler = CohortHandler(send_callback, progress)
        self.map_server: MapServer | None = None

    def handle_request(self, request: Message) -> protocol.Response:
        """Execute `request`. Its project snapshot replaces the entries in the project's file."""
        with use_project_snapshot(getattr(request, "project", None)):
            return self._dispatch_request(request)

    def _dispatch_request(self, request: Message) -> protocol.Response:
        match request:
            case protocol.HandshakeRequest():  # The server has verified the version.
                return protocol.EmptyResponse()
            case protocol.AnnotateRequest():
                return self._annotate_image(request)
            case protocol.LoadCellsRequest():
                return self._load_cells(request)
            case protocol.SyncCorrectionsRequest() | protocol.WithdrawCorrectionsRequest():
                return self._update_corrections(request)
            case protocol.OutlineNucleusRequest():
                return self._outline_nucleus(request)
            case protocol.ReviewRequest():
                return self._select_review_cells(request)
            case protocol.RetrainRequest() | protocol.RevertModelRequest() if (
                request.is_retry
                and not RetrainingJournal(Path(request.staging_directory)).record_crash()
            ):
                return protocol.EmptyResponse()
            case protocol.RetrainRequest():
                return self._retrain_model(request)
            case protocol.RollbackRequest():
                return self._roll_back_retraining(request)
            case protocol.RevertModelRequest():
                return self._revert_model(request)
            case protocol.CellMapRequest():
                return self._start_cell_map(request)
            case protocol.UseModelRequest():
                return self._use_model(request)
            case protocol.ImportTableRequest():
                return self._cohort_handler.import_table(request)
            case protocol.PlanRequest():
                return self._cohort_handler.plan_command(request)
            case protocol.TrainRequest():
                return self._cohort_handler.train_model(request)
            case protocol.EvaluateRequest():
                return self._cohort_handler.evaluate_model(request)
            case protocol.UpdateTablesRequest():
                return self._update_tables(request)
            case protocol.DoctorRequest():
                return protocol.MessageResponse("\n\n".join(map(str, doctor())))
        raise TypeError(f"{request!r} is not a request.")

    def _open_project(self, project: protocol.ProjectSnapshot) -> PluginWorkspace:
        return PluginWorkspace.from_project(project, self._send_callback)

    def _open_image(
        self, image: protocol.ImageSnapshot, z_index: int | None = None
    ) -> tuple[PluginWorkspace, WorkspaceSlide, Pipeline]:
        workspace = PluginWorkspace.from_image(image, self._send_callback, z_index)
        return workspace, workspace.slides[0], workspace.load_pipeline(image.model_directory)

    def _annotate_image(self, request: protocol.AnnotateRequest) -> protocol.AnnotateResponse:
        workspace, slide, pipeline = self._open_image(request.image, request.z_index)
        workspace.skip_current = request.skip_current
        region_px = shapely.from_wkb(request.region_wkb_hex)
        region_types = slide.last_region_types
        if request.region_types is not None:
            workspace.collect_edits(slide, pipeline.cell_models.cell_classifier)
            region_types = resolve_region_types(
                request.region_types, pipeline, workspace.corrections
            )
        task = SlideTask(
            slide, None, region_px, request.use_existing_nuclei, region_types=region_types
        )

        def annotate_with(task_pipeline: Pipeline, redo: bool) -> Result:
            ((_, result),) = annotate_slides(
                workspace, [task], task_pipeline, redo=redo, progress=self._progress
            )
            if result.error:
                raise QulymphError(result.error)
            return result

        if request.restore_deleted:
            workspace.collect_edits(slide, pipeline.cell_models.cell_classifier)
            _withdraw_corrections(workspace, slide, region_px, only_deletions=True)
        if request.show_cells_first and pipeline.predicts_subtypes:
            annotate_with(replace(pipeline, skip_subtyping=True), request.redo)
            result = annotate_with(pipeline, redo=False)
        elif workspace.project_path and not (region_px or task.use_existing_nuclei or request.redo):
            analyse_image = partial(annotate_with, pipeline, redo=False)
            result = self._cohort_handler.time_analysis(
                slide.entry, workspace.project_path, pipeline, analyse_image
            )
        else:
            result = annotate_with(pipeline, request.redo)
        assert result.summary
        note = " ".join([result.note, *workspace.edit_warnings.values()]).strip()
        return protocol.AnnotateResponse(dict(result.summary), note, result.skipped)

    def _load_cells(self, request: protocol.LoadCellsRequest) -> protocol.LoadCellsResponse:
        workspace, slide, pipeline = self._open_image(request.image)
        workspace.collect_edits(slide, pipeline.cell_models.cell_classifier)
        summary = slide.summary
        if not summary or not _has_same_cell_models(slide, pipeline):
            raise QulymphError(
                "This image's cells come from another model; analyse it again first."
            )
        region_px = shapely.from_wkb(request.region_wkb_hex)
        output_directory = slide.results_directory / "loaded"
        max_cell_count = workspace.create_gateway(slide).get_max_cell_count()
        for _, analysis in iterate_analyses(
            [slide], pipeline, workspace.corrections, self._progress
        ):
            write_area_cells(analysis, region_px, summary, output_directory, max_cell_count)
        return protocol.LoadCellsResponse(get_analysed_plane(summary) or 0)

    def _update_corrections(
        self, request: protocol.SyncCorrectionsRequest | protocol.WithdrawCorrectionsRequest
    ) -> protocol.CorrectionsResponse:
        workspace, slide, pipeline = self._open_image(request.image)
        store = workspace.corrections
        assert store
        workspace.collect_edits(slide, pipeline.cell_models.cell_classifier)
        withdrawn_count = 0
        if isinstance(request, protocol.WithdrawCorrectionsRequest):
            region_px = shapely.from_wkb(request.region_wkb_hex)
            withdrawn_count = _withdraw_corrections(
                workspace, slide, region_px, only_deletions=False
            )
        cell_states = []
        if slide.is_analysed and not slide.uses_existing_nuclei:
            for _, analysis in iterate_analyses([slide], pipeline, store, self._progress):
                history = store.list_history(analysis.slide_identity)
                cell_states = describe_corrected_cells(analysis, history)
        area_count = 0
        if store.list_active_areas():
            with slide.entry.open_slide(default_mpp=ANALYSIS_MPP) as opened_slide:
                identity = resolve_slide_identity(store, opened_slide)
            area_count = len(store.list_active_areas(identity))
        return protocol.CorrectionsResponse(cell_states, withdrawn_count, area_count)

    def _outline_nucleus(
        self, request: protocol.OutlineNucleusRequest
    ) -> protocol.OutlineNucleusResponse:
        _, slide, pipeline = self._open_image(request.image)
        with slide.open_slide() as opened_slide:
            vertices_px = outline_nucleus(
                opened_slide, (request.x, request.y), pipeline.cell_models.segmenter
            )
        return protocol.OutlineNucleusResponse(vertices_px.tolist())

    def _select_review_cells(self, request: protocol.ReviewRequest) -> protocol.ReviewResponse:
        analysed_slides = self._open_project(request.project).analysed_slides
        workspace, slide, pipeline = self._open_image(request.image)
        store = workspace.corrections
        assert store
        positions_px = select_review_positions(
            slide,
            analysed_slides,
            pipeline,
            store,
            request.seed,
            self._progress,
            request.class_name,
        )
        cell_types = collect_cell_types(store.list_active(), DEFAULT_CLASSES)
        classes = [cell_type._asdict() for cell_type in cell_types]
        return protocol.ReviewResponse(positions_px.tolist(), classes)

    def _retrain_model(self, request: protocol.RetrainRequest) -> protocol.MessageResponse:
        workspace = self._open_project(request.project)
        config = RetrainingConfig(
            recall_classes=request.recall_classes, upgrade=request.upgrade_segmenter
        )
        staging_directory = Path(request.staging_directory)
        try:
            retraining = retrain_model(workspace, config, staging_directory, self._progress)
        except SlidesFailed as error:
            raise QulymphError(
                "No image could be reclassified, so the project keeps its model. "
                + _describe_failures(error.results)[0]
            ) from error
        assert retraining.model
        headings = [
            retraining.scores.describe() if retraining.scores else "",
            describe_model(retraining.model),
            retraining.describe_matching(),
        ]
        return _describe_retraining(headings, workspace, retraining)

    def _roll_back_retraining(self, request: protocol.RollbackRequest) -> protocol.EmptyResponse:
        workspace = self._open_project(request.project)
        pipeline = workspace.load_pipeline()
        journal = RetrainingJournal(Path(request.staging_directory))
        results = restore_slides(workspace, journal, lambda: pipeline)
        workspace.write_tables(pipeline, results)
        return protocol.EmptyResponse()

    def _revert_model(self, request: protocol.RevertModelRequest) -> protocol.MessageResponse:
        workspace = self._open_project(request.project)
        retraining = revert_model(
            workspace, Path(request.staging_directory), progress=self._progress
        )
        model_name = retraining.model.folder.name if retraining.model else "no model"
        heading = f"The project uses {model_name} again."
        return _describe_retraining([heading], workspace, retraining)

    def _start_cell_map(self, request: protocol.CellMapRequest) -> protocol.CellMapResponse:
        workspace = self._open_project(request.project)
        pipeline = workspace.load_pipeline()
        with workspace.lock_and_collect_edits(pipeline.cell_models.cell_classifier, self._progress):
            session = MapSession.from_workspace(workspace, pipeline, self._progress)
        if self.map_server:
            self.map_server.server_close()
        navigation_file = Path(request.navigation_file) if request.navigation_file else None
        self.map_server = session.start_server(navigation_file)
        return protocol.CellMapResponse(self.map_server.url)

    def _use_model(self, request: protocol.UseModelRequest) -> protocol.MessageResponse:
        model = open_model(Path(request.model_directory)) if request.model_directory else None
        if request.project:
            workspace = self._open_project(request.project)
            set_current_model(workspace.directory, model.folder if model else None)
            workspace.update_tables({})
        if not model or not model.metadata.method:
            return protocol.MessageResponse("Cells will be found and typed, with no subtype.")
        class_names = ", ".join(model.metadata.classes)
        return protocol.MessageResponse(f"{model.folder.name} tells apart {class_names}.")

    def _update_tables(
        self, request: protocol.UpdateTablesRequest
    ) -> protocol.UpdateTablesResponse:
        workspace = self._open_project(request.project)
        results = {}
        for slide in workspace.slides:
            entry_id = slide.entry.entry_id
            if (error := request.errors_by_entry.get(entry_id)) is not None:
                results[entry_id] = Result(slide.name, error=error or None)
        cases = workspace.update_tables(results, request.is_batch, request.model_directory)
        return protocol.UpdateTablesResponse(_describe_disagreements(cases))


def _has_same_cell_models(slide: WorkspaceSlide, pipeline: Pipeline) -> bool:
    """Return whether `pipeline` gives the cells and types of the slide's last analysis."""
    stages = pipeline.model.metadata.classifier_stages if pipeline.model else []
    rules = pipeline.cell_models.cell_classifier.rules
    return bool(
        slide.last_settings.get("segmenter") == pipeline.cell_models.segmenter.identity
        and slide.last_settings.get("cell_rules", CellRules.ABSOLUTE) == rules
        and slide.last_model.get("lessons", []) == stages
    )


def _withdraw_corrections(
    workspace: PluginWorkspace,
    slide: WorkspaceSlide,
    region_px: shapely.Geometry | None,
    only_deletions: bool,
) -> int:
    """Withdraw the corrections in `region_px` (None: everywhere), and return their count."""
    if workspace.corrections is None:
        return 0
    with slide.entry.open_slide(default_mpp=ANALYSIS_MPP) as opened_slide:
        return withdraw_within(workspace.corrections, opened_slide, region_px, only_deletions)


def _describe_failures(results: Iterable[Result]) -> list[str]:
    return [f"{result.name}: {result.error}" for result in results if result.error]


def _describe_disagreements(cases: Iterable[CaseResult]) -> list[str]:
    return [f"Case {case.case}: {case.disagreement}" for case in cases if case.disagreement]


def _describe_retraining(
    headings: list[str], workspace: PluginWorkspace, retraining: RetrainingResult
) -> protocol.MessageResponse:
    paragraphs = [
        *headings,
        *(f"{name}: {warning}" for name, warning in workspace.edit_warnings.items()),
        *_describe_failures(retraining.results),
        *_describe_disagreements(retraining.cases),
    ]
    table = retraining.scores.to_table() if retraining.scores else None
    return protocol.MessageResponse("\n\n".join(filter(None, paragraphs)), table=table)
