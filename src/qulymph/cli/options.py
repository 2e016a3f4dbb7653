"""The parameter types and option decorators that several commands share.

Choices come from registries that import only the standard library, so `--help` loads no torch.
"""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from qulymph.cells.segmenters.registry import DEFAULT_SEGMENTER, SEGMENTERS
from qulymph.config import BAG_TYPES, DEFAULT_RESULTS_DIRECTORY, PRESETS
from qulymph.features.encoders.registry import ENCODERS

type Command = Callable[..., None]
type Decorator = Callable[[Command], Command]


class _UserPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Expand a leading ~, which Windows shells do not."""
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111


PATH = _UserPath(path_type=Path)


def _expand_wildcards(_: click.Context, __: click.Parameter, paths: tuple[Path, ...]) -> list[Path]:
    """Expand * and ?, which Windows shells do not. Brackets are part of a file's name."""
    expanded = []
    for path in paths:
        pattern = str(path).replace("[", "[[]")
        matches = [] if path.exists() else sorted(glob.glob(pattern))  # noqa: PTH207
        expanded += list(map(Path, matches)) or [path]
    return expanded


def parse_key_values(
    _: click.Context, __: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, str]:
    """Convert the KEY=VALUE arguments of a repeatable option into a dictionary."""
    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise click.BadParameter("write it as KEY=VALUE")
        values[key.strip()] = value.strip()
    return values


def format_choices(choices: Iterable[str]) -> str:
    """Return two or more `choices` as "a, b or c"."""
    *leading, last = choices
    return f"{', '.join(leading)} or {last}"


def _combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators` from top to bottom."""

    def apply_decorators(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


targets_argument = click.argument(
    "targets", nargs=-1, required=True, type=PATH, callback=_expand_wildcards
)

device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda", "mps"]),
    default="auto",
    show_default=True,
    help="Where the networks run; auto selects the fastest available device.",
)

seed_option = click.option("--seed", type=click.IntRange(0), default=0, show_default=True)

features_option = click.option(
    "--features", type=PATH, help="A directory of TRIDENT's or CLAM's .h5 files, one per slide."
)

runtime_options = _combine_decorators(
    device_option,
    click.option(
        "--workers",
        type=click.IntRange(1),
        help="Local processes. [default: one per GPU, or as cores and memory allow]",
    ),
    click.option("--scheduler", help="The address of a Dask cluster that shares the files."),
)
"""The fields of `RuntimeConfig`."""

segmenter_options = _combine_decorators(
    click.option(
        "--segmenter",
        type=click.Choice(list(SEGMENTERS)),
        default=DEFAULT_SEGMENTER,
        show_default=True,
    ),
    click.option(
        "--weights", type=PATH, help="From 'train-segmenter', or HoVer-Net's CoNSeP checkpoint."
    ),
)
"""The fields of `SegmenterConfig`."""

workspace_options = _combine_decorators(
    targets_argument,
    device_option,
    click.option(
        "--results",
        type=PATH,
        default=DEFAULT_RESULTS_DIRECTORY,
        show_default=True,
        help="For slides: the --out of 'annotate', which stores their corrections.",
    ),
    click.option("--model", type=PATH, help="A model's directory. [default: the current model]"),
    click.option("--mpp", type=float, help="Microns per pixel. [default: as last analysed]"),
)
"""For the commands that operate on a project, or on slides and their results."""

training_options = _combine_decorators(
    click.argument("cohort", type=PATH),
    click.option(
        "--encoder",
        help=f"{', '.join(ENCODERS)}, any timm model, an ID on huggingface.co or a directory. "
        "[default: the texture statistics of resnet18]",
    ),
    features_option,
    click.option(
        "--backbone",
        "backbones",
        multiple=True,
        help="For cnn and ensemble: vgg16, vgg19, densenet201, inception_v3, xception or any "
        "timm model. [default: inception_v3, and for an ensemble xception too]",
    ),
    click.option("--fine-tune", is_flag=True, help="Train the backbones too; slow on a CPU."),
    click.option("--preset", type=click.Choice(PRESETS), help="The published configuration."),
    click.option(
        "--bags",
        type=click.Choice(BAG_TYPES),
        default="slides",
        help="In a project: the objects that have a diagnosis.",
    ),
    click.option("--mpp", type=float, help="Microns per pixel, for slides with no pixel size."),
    seed_option,
    click.option("--results", type=PATH, help="For a table: the directory with its corrections."),
    click.option("--cells", type=PATH, help="A model whose segmenter and cell classifier to use."),
    segmenter_options,
    runtime_options,
)
"""The options that `train` and `evaluate` share: the keys of `TrainingOptions`."""
