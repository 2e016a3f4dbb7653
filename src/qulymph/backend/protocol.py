"""The messages between the QuPath plugin and the backend, one JSON object per line.

The plugin sends a `HandshakeRequest` first, then one `Request` at a time. The backend answers with
any number of events and callbacks (`qupath.gateway`), and then with exactly one `Response`.
Geometries are hexadecimal WKB in QuPath's full-resolution pixels; None is the whole image.

After changing a message, update Protocol.groovy and tests/backend/protocol_messages.json, and
increment `PROTOCOL_VERSION` on both sides.
"""

import json
from typing import Any, Literal

import msgspec

from qulymph.data.cohort_problems import Problem
from qulymph.qupath.gateway import Callback, CallbackError, CallbackResult, Message

PROTOCOL_VERSION = 3

type Command = Literal["check", "analyse", "train", "evaluate"]
"""A command on a whole project. "check" only lists the problems of the cohort table."""


class ImageSnapshot(msgspec.Struct, rename="camel", frozen=True):
    """One image as QuPath has it now, and the model to analyse it with."""

    entry_id: str
    """Empty outside a project."""
    name: str
    server_builder: dict[str, Any]
    results_directory: str
    project_path: str | None = None
    model_directory: str | None = None
    """If None, the project's current model is used."""


class EntrySnapshot(msgspec.Struct, rename="camel", frozen=True):
    """One project entry as QuPath has it now."""

    entry_id: str
    server_builder: dict[str, Any]
    name: str = ""
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    is_open: bool = False


class ProjectSnapshot(msgspec.Struct, rename="camel", frozen=True):
    """An open project. Its entries may have pixel sizes and metadata that are not saved yet."""

    path: str
    entries: list[EntrySnapshot]


class Request(Message, frozen=True):
    """A command from the plugin."""


class HandshakeRequest(Request, frozen=True):
    """Check that the plugin and the backend use the same protocol."""

    protocol_version: int


class AnnotateRequest(Request, frozen=True):
    """Analyse an image or a region of it, and import the results."""

    image: ImageSnapshot
    region_wkb_hex: str | None = None
    z_index: int | None = None
    """If None, the last analysed plane is used, or else the sharpest."""
    use_existing_nuclei: bool = False
    redo: bool = False
    skip_current: bool = False
    """Skip the import if the image already holds the current results."""
    restore_deleted: bool = False
    show_cells_first: bool = False
    """Import the cells before the subtype classifier runs."""
    region_types: list[str] | None = None
    """The cell types that get proposed regions besides the default ones. If None, those of the
    image's last analysis."""


class LoadCellsRequest(Request, frozen=True):
    """Write the cells of a region of an analysed image to the results' `loaded` directory."""

    image: ImageSnapshot
    region_wkb_hex: str


class SyncCorrectionsRequest(Request, frozen=True):
    """Store an image's edits as corrections."""

    image: ImageSnapshot


class WithdrawCorrectionsRequest(Request, frozen=True):
    """Withdraw the corrections in a region of an image."""

    image: ImageSnapshot
    region_wkb_hex: str | None = None


class OutlineNucleusRequest(Request, frozen=True):
    """Outline the nucleus at (x, y), in pixels. Nothing is stored."""

    image: ImageSnapshot
    x: float
    y: float


class ReviewRequest(Request, frozen=True):
    """Select the cells of an image to label next."""

    image: ImageSnapshot
    project: ProjectSnapshot
    seed: int
    class_name: str | None = None
    """If set, the cells are selected for this class."""


class RetrainRequest(Request, frozen=True):
    """Retrain the project's model from its corrections, and reclassify its images."""

    project: ProjectSnapshot
    staging_directory: str
    """An empty directory, which the plugin creates and deletes."""
    recall_classes: list[str] | None = None
    is_retry: bool = False
    """Resume after the process crashed, without the image that it was analysing. If it was
    analysing none, the response is an `EmptyResponse`."""
    upgrade_segmenter: bool = False
    """Move the project to this release's segmenter and cell type rules. This needs no label."""


class RollbackRequest(Request, frozen=True):
    """Restore the images that a failed or killed `RetrainRequest` had reclassified."""

    project: ProjectSnapshot
    staging_directory: str


class RevertModelRequest(Request, frozen=True):
    """Make the project's previous model current, and reclassify its images."""

    project: ProjectSnapshot
    staging_directory: str
    is_retry: bool = False
    """Both fields are as in `RetrainRequest`."""


class CellMapRequest(Request, frozen=True):
    """Start the server of the project's cell map."""

    project: ProjectSnapshot
    navigation_file: str | None = None
    """The file to which the map writes a clicked cell, for the plugin to show."""


class UseModelRequest(Request, frozen=True):
    """Validate a model and, given a project, make it current. No directory selects no model."""

    project: ProjectSnapshot | None = None
    model_directory: str | None = None


class ImportTableRequest(Request, frozen=True):
    """Match the rows of a cohort table to the project's images."""

    project: ProjectSnapshot
    table_path: str


class PlanRequest(Request, frozen=True):
    """Describe a command, list its problems and estimate its duration, without starting it."""

    project: ProjectSnapshot
    command: Command
    entry_ids: list[str] | None = None
    """The selected images. If None, all that the command can use."""
    bag_type: str = "slides"
    use_existing_nuclei: bool = False


class TrainRequest(Request, frozen=True):
    """Train a subtype model on the project's diagnoses, and make it current."""

    project: ProjectSnapshot
    bag_type: str
    entry_ids: list[str] | None = None
    """As in `PlanRequest`, whose steps the `Stage.STEPS` progress counts."""


class EvaluateRequest(Request, frozen=True):
    """Cross-validate a subtype model on the project's diagnoses."""

    project: ProjectSnapshot
    bag_type: str
    entry_ids: list[str] | None = None
    """As in `TrainRequest`."""


class UpdateTablesRequest(Request, frozen=True):
    """Rewrite the project's results.csv and cases.csv."""

    project: ProjectSnapshot
    errors_by_entry: dict[str, str] = msgspec.field(default_factory=dict)
    """For each entry analysed since the last update: its error, or an empty string."""
    is_batch: bool = False
    model_directory: str | None = None


class DoctorRequest(Request, frozen=True):
    """Check the installation."""


class ProgressEvent(Message, frozen=True):
    """The completed and total step counts of a stage."""

    stage: str
    done: int
    total: int


class WarningEvent(Message, frozen=True):
    """The warnings logged during a request whose response is no `MessageResponse`."""

    warnings: list[str]


class Response(Message, frozen=True):
    """The last message of a request."""


class ErrorResponse(Response, frozen=True):
    """The request failed. Plugins that predate the handshake also show `error` to the user."""

    error: str


class EmptyResponse(Response, frozen=True):
    """The request succeeded and has no result."""


class MessageResponse(Response, frozen=True):
    """Text for the user, followed by any logged warnings, and perhaps a report to open."""

    message: str
    report_path: str | None = None
    table: list[list[str]] | None = None
    """The column headings, followed by the rows."""


class AnnotateResponse(Response, frozen=True):
    """The content of summary.json, remarks for the user, and whether the import was skipped."""

    summary: dict[str, Any]
    note: str
    skipped: bool


class LoadCellsResponse(Response, frozen=True):
    """The plane on which the loaded cells lie."""

    z_index: int


class CorrectionsResponse(Response, frozen=True):
    """The position and current type of each cell that has or had a correction."""

    cell_states: list[dict[str, Any]]
    withdrawn_count: int = 0
    area_count: int = 0
    """The number of the image's active area corrections."""


class OutlineNucleusResponse(Response, frozen=True):
    """The (x, y) vertices of the nucleus, in pixels."""

    vertices: list[list[float]]


class ReviewResponse(Response, frozen=True):
    """The (x, y) centres of the cells to review, in pixels, and the classes to offer."""

    positions: list[list[float]]
    classes: list[dict[str, Any]]


class CellMapResponse(Response, frozen=True):
    """The loopback address of the cell map's page."""

    url: str


class ImportTableResponse(Response, frozen=True):
    """The table's non-empty values by entry ID and column, and what could not be imported."""

    values_by_entry: dict[str, dict[str, str]]
    problems: list[str]


class PlannedImage(msgspec.Struct, rename="camel", frozen=True):
    """The state of one project entry in a plan."""

    entry_id: str
    is_selected: bool
    note: str
    mpp: list[float]
    """The x and y pixel size of the entry or its file; empty if it has none."""


class PlannedStep(msgspec.Struct, frozen=True):
    """A step of the overall progress, and its estimated duration on this computer."""

    title: str
    seconds: float


class PlanResponse(Response, frozen=True):
    """A command's plan. An analysis has one step for each selected image, in order."""

    description: str
    images: list[PlannedImage]
    problems: list[Problem]
    steps: list[PlannedStep]
    estimate_basis: str


class UpdateTablesResponse(Response, frozen=True):
    """One sentence for each case whose slides disagree."""

    disagreements: list[str]


_CONCRETE_TYPES: list[type[Message]] = [
    *Request.__subclasses__(),
    *Response.__subclasses__(),
    *Callback.__subclasses__(),
    CallbackResult,
    CallbackError,
    ProgressEvent,
    WarningEvent,
]
MESSAGE_TYPES = {message_type.__name__: message_type for message_type in _CONCRETE_TYPES}


def encode_message(message: Message) -> str:
    """Return `message` as one line of ASCII JSON."""
    # A summary may hold NumPy scalars.
    return json.dumps(msgspec.to_builtins(message, enc_hook=lambda scalar: scalar.item()))


def decode_message(line: str | bytes) -> Message:
    """Return the message in `line`. Raises `ValueError` if it matches no message type."""
    # QuPath writes an unknown magnification as NaN, which msgspec's JSON parser rejects.
    fields = json.loads(line)
    type_name = fields.get("type") if isinstance(fields, dict) else None
    if not isinstance(type_name, str) or type_name not in MESSAGE_TYPES:
        raise ValueError(f"The message type {type_name!r} is unknown.")
    return msgspec.convert(fields, MESSAGE_TYPES[type_name])
