"""The `qulymph` command line. Each command imports its implementation only when it runs."""

import io
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

import qulymph
from qulymph.cli.display import show_corrections, show_file_predictions, show_progress, show_results
from qulymph.cli.options import (
    PATH,
    device_option,
    features_option,
    format_choices,
    parse_key_values,
    runtime_options,
    seed_option,
    segmenter_options,
    targets_argument,
    training_options,
    workspace_options,
)
from qulymph.config import DEFAULT_METHOD, DEFAULT_RESULTS_DIRECTORY, EXPORT_TABLES, NUCLEI_SOURCES
from qulymph.errors import OutOfMemoryError, is_out_of_memory
from qulymph.subtyping.methods import METHODS, PAPER_METHODS

_METHOD_HELP = f"{format_choices(METHODS)}."


class _CommandGroup(click.Group):
    """Reports an expected error as one line, with exit status 1."""

    def main(self, *args: Any, **options: Any) -> Any:
        # On Windows, click would expand even quoted patterns, and read "a[1].tif" as "a1.tif".
        return super().main(*args, windows_expand_args=False, **options)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the console's encoding.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # As with "| head"; click exits without a message.
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise click.ClickException(str(OutOfMemoryError("this command"))) from error
            if isinstance(error, qulymph.QulymphError):
                raise click.ClickException(str(error)) from error
            if isinstance(error, OSError):
                raise click.ClickException(f"{error}; check it with 'qulymph doctor'.") from error
            raise


@contextmanager
def _show_results_on_failure() -> Iterator[None]:
    """List the result of every slide of a batch in which some failed."""
    try:
        yield
    except qulymph.SlidesFailed as failure:
        if len(failure.results) > 1:
            show_results(failure.results)
        raise


@click.group(cls=_CommandGroup)
@click.version_option(package_name="qulymph")
def main() -> None:
    """Explainable lymphoma subtyping for QuPath. For research only."""


@main.command()
@targets_argument
@click.option("--model", type=PATH, help="A directory written by 'train'.")
@click.option("--out", type=PATH, default=DEFAULT_RESULTS_DIRECTORY, show_default=True)
@click.option("--mpp", type=float, help="Microns per pixel, overriding the file's.")
@click.option("--redo", is_flag=True, help="Analyse again even if the results are current.")
@click.option(
    "--name", "names", multiple=True, help="Only a project's images of this name; * is a wildcard."
)
@click.option(
    "--where",
    multiple=True,
    callback=parse_key_values,
    help="Only a project's images with this KEY=VALUE.",
)
@click.option(
    "--nuclei",
    type=click.Choice(NUCLEI_SOURCES),
    default="find",
    help="'existing' classifies the detections that another tool added to a project.",
)
@click.option("--regions", type=PATH, help="Your annotations of one slide, as GeoJSON.")
@click.option("--regions-for", multiple=True, help="Also propose regions rich in this cell type.")
@click.option("--encoder", type=PATH, help="The directory of the model's encoder, if it is local.")
@features_option
@segmenter_options
@runtime_options
def annotate(targets: list[Path], **options: Any) -> None:
    """Detect and classify cells, and subtype with a model.

    TARGETS are slides, images, directories, tables with the columns file and case, or closed QuPath
    projects. A project is written in place, anything else to OUT/<file stem>/.
    """
    with _show_results_on_failure(), show_progress() as progress:
        results = qulymph.annotate(targets, progress=progress, **options)
    show_results(results)


@main.command()
@click.option("--out", type=PATH, required=True, help="A new directory for the model.")
@click.option("--method", default=DEFAULT_METHOD, show_default=True, help=_METHOD_HELP)
@training_options
def train(cohort: Path, out: Path, **options: Any) -> None:
    """Train a subtype model.

    COHORT is a table with the columns file, diagnosis, case and optionally mpp and site; a QuPath
    project whose images have those as metadata; or a directory with a subdirectory for each class.
    """
    with show_progress() as progress:
        model = qulymph.train(cohort, out, progress=progress, **options)
    click.echo(f"{model}\nRun 'qulymph evaluate' to measure its accuracy.")


@main.command()
@click.option(
    "--out", type=PATH, help="A new directory. [default: a new one in qulymph-evaluations]"
)
@click.option(
    "--method",
    "methods",
    multiple=True,
    help=f"{_METHOD_HELP} 'all' is the {len(PAPER_METHODS)} methods of the WEG-MoE paper. "
    f"[default: {DEFAULT_METHOD}]",
)
@click.option("--test", type=PATH, help="A second cohort to test on, instead of folds.")
@click.option(
    "--split",
    type=click.Choice(["case", "site", "image"]),
    default="case",
    show_default=True,
    help="The unit that is held out. By image, patients leak and the metrics are too high.",
)
@click.option("--repeats", type=click.IntRange(1, 100), default=1, help="Shuffles of the folds.")
@training_options
def evaluate(cohort: Path, out: Path | None, **options: Any) -> None:
    """Evaluate methods on held-out cases, in five folds.

    COHORT is as for 'train'.
    """
    with show_progress() as progress:
        evaluation = qulymph.evaluate(cohort, out, progress=progress, **options)
    click.echo(str(evaluation))


@main.command()
@targets_argument
@click.option("--model", type=PATH, required=True, help="A model trained on feature files.")
@click.option("--out", type=PATH, help="A new directory for predictions.csv and cases.csv.")
@device_option
def predict(targets: list[Path], **options: Any) -> None:
    """Subtype feature files, without their slides.

    TARGETS are .h5, .pt or .npy files, directories, or tables with the columns file and case.
    """
    with show_progress() as progress:
        predictions = qulymph.predict(targets, progress=progress, **options)
    show_file_predictions(predictions)


@main.command()
@workspace_options
@click.option(
    "--recall", multiple=True, help="A class whose recall to favour. [default: as before, or LBC]"
)
@click.option(
    "--features", type=click.Choice(["segmenter", "resnet34"]), help="For the cell classifier."
)
@click.option("--cohort", type=PATH, help="The slides on which to refit the subtype model.")
@click.option("--upgrade", is_flag=True, help="Move to this release's segmenter and cell types.")
@click.option("--back", is_flag=True, help="Revert to the previous model.")
@segmenter_options
def retrain(targets: list[Path], recall: tuple[str, ...], **options: Any) -> None:
    """Learn cell types and compartments from corrections, and reclassify the analysed slides.

    TARGETS are one closed QuPath project, or slides and directories.
    """
    with _show_results_on_failure(), show_progress() as progress:
        outcome = qulymph.retrain(targets, recall=recall or None, progress=progress, **options)
    if outcome.scores:
        click.echo(str(outcome.scores))
    click.echo(str(outcome.model or "No model."))
    if matching := outcome.describe_matching():
        click.echo(matching)
    show_results(outcome.results)


@main.command("map")
@workspace_options
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def serve_cell_map(targets: list[Path], no_browser: bool, **options: Any) -> None:
    """Open a t-SNE map of the cells in a browser, for labelling.

    TARGETS are one closed QuPath project, or slides and directories.
    """
    with show_progress() as progress:
        server = qulymph.cell_map(targets, progress=progress, **options)
    with server, suppress(KeyboardInterrupt):
        click.echo(f"The map is at {server.url}\nPress Ctrl-C to stop, then run 'qulymph retrain'.")
        if not no_browser:
            click.launch(server.url)
        while not threading.Event().wait(1):  # Windows cannot interrupt a wait with no timeout.
            pass


@main.command("corrections")
@click.argument("target", type=PATH)
@click.option("--merge", type=PATH, help="Another project, results directory or exported file.")
@click.option("--areas", type=PATH, help="Corrected compartments of one slide, as GeoJSON.")
@click.option("--slide", type=PATH, help="The slide of --areas.")
@click.option("--withdraw", multiple=True, help="A correction's ID, as listed.")
@click.option("--export", type=PATH, help="A new .json file for the complete history.")
def manage_corrections(target: Path, **options: Any) -> None:
    """List, import, merge, withdraw or export the corrections of a project or results directory."""
    with show_progress():
        correction_list = qulymph.corrections(target, **options)
    show_corrections(correction_list, list_each=not any(options.values()))


@main.command()
@workspace_options
@click.option("--out", type=PATH, required=True, help="A directory for the tables.")
@click.option(
    "--table",
    "tables",
    multiple=True,
    metavar="NAME",
    help=f"Write only this table; repeat it for several. {format_choices(EXPORT_TABLES)}.",
)
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="NAME",
    help="Also write this cohort column or metadata key; repeat it for several, or give 'all'.",
)
@click.option("--embeddings/--no-embeddings", default=True, help="Run the image encoder.")
@features_option
def export(targets: list[Path], out: Path, **options: Any) -> None:
    """Write cells, graphs, patches and slide features as GeoParquet, Parquet and AnnData.

    TARGETS are one closed QuPath project, or cohort tables, slides and directories.
    """
    with show_progress() as progress:
        files = qulymph.export(targets, out, progress=progress, **options)
    click.echo("\n".join(map(str, files)))


@main.command("demo")
@click.argument("directory", type=PATH)
@seed_option
@device_option
def run_demo(directory: Path, **options: Any) -> None:
    """Generate a synthetic cohort in DIRECTORY, train on it and annotate a held-out slide."""
    with show_progress() as progress:
        result = qulymph.demo(directory, progress=progress, **options)
    show_results([result])


@main.command()
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, required=True, help="A new .safetensors file.")
@click.option(
    "--stage", type=click.Choice(["teacher", "student"]), default="student", show_default=True
)
@click.option("--teacher", type=PATH, help="The file of '--stage teacher', to distil from.")
@click.option(
    "--size", type=click.Choice(["xs", "s", "m", "l", "xl"]), help="A student's. [default: m]"
)
@click.option("--fine-tune", is_flag=True, help="Start from the shipped weights.")
@click.option("--steps", type=click.IntRange(1), help="[default: by stage; 600 to fine-tune]")
@click.option("--mpp", type=float, help="Microns per pixel, for images with no pixel size.")
@device_option
def train_segmenter(data: Path, out: Path, **options: Any) -> None:
    """Train the nucleus segmenter on the labelled images in DATA."""
    with show_progress() as progress:
        qulymph.train_segmenter(data, out, progress=progress, **options)
    click.echo(f"Weights: {out}")


@main.command()
@click.option("--uninstall", is_flag=True, help="Remove the menu. Projects and models stay.")
def install(uninstall: bool) -> None:
    """Add Extensions > qulymph to QuPath, or upgrade it.

    If QuPath is not found, set PAQUO_QUPATH_DIR to its directory.
    """
    if uninstall:
        click.echo("Removed the menu." if qulymph.uninstall() else "The menu was not installed.")
        return
    with show_progress() as progress:
        jar_path = qulymph.install(progress=progress)
    click.echo(f"Installed {jar_path}.\nStart QuPath again, and look under Extensions > qulymph.")


@main.command("cache")
@click.option("--clear", is_flag=True, help="Empty it. Corrections, models and results stay.")
@click.option("--limit", "limit_gb", type=float, help="Its maximum size from now on, in gigabytes.")
def manage_cache(**options: Any) -> None:
    """Show the disk space that cached analyses use."""
    click.echo(str(qulymph.cache(**options)))


@main.command("doctor")
def check_installation() -> None:
    """Check the installation, and say how to fix each problem."""
    checks = qulymph.doctor()
    click.echo("\n".join(map(str, checks)))
    sys.exit(0 if all(check.ok for check in checks) else 1)


@main.command(hidden=True)
def serve() -> None:
    """Handle requests from the QuPath plugin on the standard streams."""
    from qulymph.backend import server

    server.serve()
