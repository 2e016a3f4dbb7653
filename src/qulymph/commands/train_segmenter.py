"""The `train-segmenter` command: teacher training, distillation and fine-tuning."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from qulymph.cells.segmenters.settings import UnetSettings
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.errors import QulymphError
from qulymph.features.encoders.weights import fetch_weights
from qulymph.filesystem import (
    compute_digest,
    compute_file_digest,
    create_temporary_directory,
    get_cache_directory,
    get_code_version,
    require_file,
    write_atomically,
)
from qulymph.models.student import ARCHITECTURES, StudentNetwork
from qulymph.models.teacher import BACKBONE, TeacherNetwork
from qulymph.progress import Progress, ignore_progress
from qulymph.runtime.devices import choose_device
from qulymph.training.segmenter.dataset import (
    DEFAULT_SOURCE_WEIGHT,
    DISTILLATION_SOURCE_WEIGHTS,
    SUPERVISED_SOURCE_WEIGHTS,
    TrainingData,
    generate_labelled_samples,
    generate_teacher_samples,
)
from qulymph.training.segmenter.fine_tuning import add_student_targets
from qulymph.training.segmenter.geojson_images import read_geojson_images
from qulymph.training.segmenter.labelled_images import read_image_types, read_labelled_images
from qulymph.training.segmenter.large_nuclei import build_annotated_sample, read_annotated_regions
from qulymph.training.segmenter.sampler import CropSampler
from qulymph.training.segmenter.samples import Sample, resample_image
from qulymph.training.segmenter.trainer import Schedule, fit_network

_TEACHER_SCHEDULE = Schedule(10_000, 1.5e-3, 0.1, batch_size=40, crop_px=256, stride=1)
_STUDENT_SCHEDULE = Schedule(30_000, 3e-3, 0.03, batch_size=48, crop_px=128, stride=2)
_FINE_TUNING_SCHEDULE = Schedule(600, 5e-4, 0.03, batch_size=8, crop_px=96, stride=2)
_CPU_BATCH_SIZE = 8
_CPU_CROP_PX = 128
_STUDENT_SETTINGS = UnetSettings(
    logit_threshold=-0.2, min_depth=0.3, min_confidence=1.25, min_area_px=10, architecture="m"
)
_MAX_MOSAIC_COUNT = 640


def _validate_options(stage: str, has_teacher: bool, size: str | None, fine_tune: bool) -> None:
    if stage not in ("teacher", "student"):
        raise QulymphError(f"There is no stage '{stage}'; choose teacher or student.")
    if size not in (None, *ARCHITECTURES):
        raise QulymphError(f"There is no size '{size}'; choose from {', '.join(ARCHITECTURES)}.")
    if stage == "teacher" and fine_tune:
        raise QulymphError("The stage 'teacher' cannot be fine-tuned; omit one of the two options.")
    if (stage == "teacher" or fine_tune) and (has_teacher or size):
        raise QulymphError(
            "The options 'teacher' and 'size' apply only to a new student; omit them."
        )


def _build_schedule(stage: str, fine_tune: bool, step_count: int | None, device: str) -> Schedule:
    if stage == "teacher":
        schedule = _TEACHER_SCHEDULE
    elif fine_tune:
        schedule = _FINE_TUNING_SCHEDULE
    else:
        schedule = _STUDENT_SCHEDULE
    if step_count:
        schedule = replace(schedule, step_count=step_count)
    if device != "cuda":
        crop_px = min(schedule.crop_px, _CPU_CROP_PX)
        schedule = replace(schedule, batch_size=_CPU_BATCH_SIZE, crop_px=crop_px)
    return schedule


def _read_training_data(directory: Path, default_mpp: float | None, device: str) -> TrainingData:
    if not (directory / "index.csv").exists():
        return TrainingData(read_geojson_images(directory, default_mpp))
    images = read_labelled_images(directory, {"train", "none"}, for_training=True)
    unlabelled_files = sorted(directory.glob("unlabelled/*/*.jpg"))
    data = TrainingData(list(map(resample_image, images)), unlabelled_files=unlabelled_files)
    data.type_indices = read_image_types(directory / "unlabelled" / "types.csv")
    annotations_file = directory / "marks.csv"
    if annotations_file.exists():
        segmenter = UnetSegmenter(device=device)
        for region in read_annotated_regions(annotations_file, "train"):
            sample, sources = build_annotated_sample(region, directory / "slides", segmenter)
            data.annotated_samples.append(sample)
            data.paste_sources += sources
    return data


def _load_teacher(path: Path) -> TeacherNetwork:
    require_file(path)
    teacher = TeacherNetwork()
    try:
        teacher.load_state_dict(load_file(path))
    except (SafetensorError, RuntimeError) as error:
        raise QulymphError(
            f"{path} holds no teacher; give the file that '--stage teacher' wrote."
        ) from error
    return teacher.eval()


def _build_network(
    stage: str, fine_tune: bool, size: str | None
) -> tuple[nn.Module, UnetSettings | None]:
    """Return the network to train, and the settings to store with it (None for a teacher)."""
    if stage == "teacher":
        return TeacherNetwork(fetch_weights(BACKBONE)), None
    if fine_tune:
        segmenter = UnetSegmenter()
        return segmenter.build_network().get_submodule("student").eval(), segmenter.settings
    settings = replace(_STUDENT_SETTINGS, architecture=size or _STUDENT_SETTINGS.architecture)
    return StudentNetwork(settings.architecture), settings


def _prepare_samples(
    data: TrainingData, step_count: int, teacher: TeacherNetwork | None, progress: Progress
) -> tuple[Iterator[Sample], Mapping[str, float]]:
    """Return a lazy iterator over the samples, and the sampling weight of each source."""
    mosaic_count = min(step_count // 10, _MAX_MOSAIC_COUNT)
    labelled_samples = generate_labelled_samples(data, mosaic_count)
    if teacher is None:
        return labelled_samples, SUPERVISED_SOURCE_WEIGHTS
    weighted_samples = (
        sample
        for sample in labelled_samples
        if DISTILLATION_SOURCE_WEIGHTS.get(sample.source, DEFAULT_SOURCE_WEIGHT) > 0
    )
    teacher_samples = generate_teacher_samples(data, teacher, progress)
    return chain(weighted_samples, teacher_samples), DISTILLATION_SOURCE_WEIGHTS


def _serialise_weights(network: nn.Module, settings: UnetSettings | None) -> bytes:
    """Return a safetensors file with float16 tensors, and `settings` in its metadata."""
    tensors = {
        name: (tensor.half() if tensor.ndim else tensor).contiguous().cpu()
        for name, tensor in network.state_dict().items()
    }
    return save(tensors, {"settings": settings.to_json()} if settings else {})


def _compute_directory_digest(directory: Path) -> str:
    """Return a digest of the path, size and modification time of each file under `directory`."""
    files = sorted(path for path in directory.rglob("*", recurse_symlinks=True) if path.is_file())
    return compute_digest(
        [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    )


def train_segmenter(
    data: str | Path,
    out: str | Path,
    *,
    stage: str = "student",
    teacher: str | Path | None = None,
    size: str | None = None,
    fine_tune: bool = False,
    steps: int | None = None,
    mpp: float | None = None,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> Path:
    """Train on the labelled images in the directory `data`, and write the weights to `out`.

    docs/nuclei.md describes the layout of `data`. `stage="teacher"` trains the large network;
    passing its file as `teacher` distils it into a student of `size`. `fine_tune` starts from the
    shipped weights. `mpp` is the pixel size, in microns, of images that declare none. An
    interrupted run resumes from its last checkpoint. Returns the path of the weights file.
    """
    data_directory = Path(data)
    output_file = Path(out)
    device = choose_device(device)
    _validate_options(stage, bool(teacher), size, fine_tune)
    if output_file.exists():
        raise QulymphError(f"{output_file} already exists; give a new file for the weights.")
    schedule = _build_schedule(stage, fine_tune, steps, device)
    teacher_network = _load_teacher(Path(teacher)).to(device) if teacher else None
    training_data = _read_training_data(data_directory, mpp, device)

    torch.manual_seed(0)
    network, settings = _build_network(stage, fine_tune, size)
    network.to(device)
    samples, source_weights = _prepare_samples(
        training_data, schedule.step_count, teacher_network, progress
    )
    if fine_tune:
        assert isinstance(network, StudentNetwork)
        samples = (add_student_targets(sample, network) for sample in samples)

    teacher_digest = compute_file_digest(Path(teacher)) if teacher else None
    inputs = _compute_directory_digest(data_directory), mpp, teacher_digest
    run_key = compute_digest(get_code_version(), inputs, stage, fine_tune, settings, schedule)
    checkpoint_file = get_cache_directory() / "training" / run_key / "segmenter"
    with create_temporary_directory(output_file) as temporary_directory:
        sampler = CropSampler(
            samples, source_weights, DEFAULT_SOURCE_WEIGHT, temporary_directory, device
        )
        sample_batch = partial(
            sampler.sample_batch, schedule.batch_size, schedule.crop_px, schedule.stride
        )
        fit_network(network, sample_batch, schedule, checkpoint_file, progress)
        del sampler, sample_batch  # Windows cannot delete files while they are memory-mapped.
        write_atomically(output_file, _serialise_weights(network, settings))
    return output_file
