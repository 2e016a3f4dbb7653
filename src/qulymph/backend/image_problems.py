"""The problems of a project's image files and pixel sizes, worded for the cohort table."""

from collections.abc import Sequence

from qulymph.data.cohort_problems import Problem, format_names
from qulymph.qupath.inspection import ImageInspection, find_identical_images
from qulymph.slides.slide import MAX_AREA_MM2, MAX_IMAGE_MPP, MAX_NUCLEI_MPP, MIN_MPP
from qulymph.training.inspection import compute_outlier_mpp


def _create_problem(
    template: str, images: Sequence[ImageInspection], column: str = "", is_error: bool = True
) -> list[Problem]:
    """Return one problem with the names of `images` at `{names}`, or none for no image."""
    if not images:
        return []
    message = template.replace("{names}", format_names([image.entry.name for image in images]))
    return [Problem(message, is_error, [image.entry.entry_id for image in images], column)]


def find_image_problems(
    images: Sequence[ImageInspection], needs_nuclei: bool = True, allow_photographs: bool = False
) -> list[Problem]:
    """Return the errors that opening and `Slide.validate_scale` would raise one at a time."""
    problems = [
        Problem(f"{image.entry.name}: {image.error}", True, [image.entry.entry_id])
        for image in images
        if image.error
    ]
    if needs_nuclei or not allow_photographs:
        problems += _create_problem(
            "No pixel size: {names}. Type the microns per pixel into the cohort table.",
            [image for image in images if not image.error and not image.mpp],
            "mpp",
        )
    max_mpp = MAX_NUCLEI_MPP if needs_nuclei else MAX_IMAGE_MPP
    out_of_range = [
        image
        for image in images
        if image.mpp and not MIN_MPP <= min(image.mpp) <= max(image.mpp) <= max_mpp
    ]
    problems += _create_problem(
        f"Pixel size outside {MIN_MPP} to {max_mpp} µm: {{names}}. Correct it in the cohort "
        "table, or use a 20x or 40x scan.",
        out_of_range,
        "mpp",
    )
    problems += _create_problem(
        f"Larger than {MAX_AREA_MM2:,} mm²: {{names}}. Check the pixel size.",
        [image for image in images if image.area_mm2 > MAX_AREA_MM2 and image not in out_of_range],
        "mpp",
    )
    return problems


def find_training_image_problems(
    images: Sequence[ImageInspection], rejects_synthetic_mix: bool
) -> list[Problem]:
    """Return the problems of `images` as one training set."""
    problems = []
    for first, *copies in find_identical_images(images):
        names = format_names([copy.entry.name for copy in copies])
        message = f"The same slide as {first.entry.name}: {names}. Use only one."
        problems.append(Problem(message, True, [copy.entry.entry_id for copy in copies]))
    usable = [(image, max(image.mpp)) for image in images if image.mpp]
    usable = [(image, mpp) for image, mpp in usable if MIN_MPP <= mpp <= MAX_NUCLEI_MPP]
    if usable:
        max_mpp = compute_outlier_mpp([mpp for _, mpp in usable])
        problems += _create_problem(
            "Far coarser than most: {names}. Every image would be read as coarsely.",
            [image for image, mpp in usable if mpp > max_mpp],
            "mpp",
            is_error=False,
        )
    synthetic = [image for image in images if image.is_synthetic]
    if any(not image.is_synthetic and not image.error for image in images):
        problems += _create_problem(
            "Synthetic slides among real ones: {names}. Use one kind only.",
            synthetic,
            is_error=rejects_synthetic_mix,
        )
    return problems
