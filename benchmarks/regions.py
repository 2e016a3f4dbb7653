"""Proposed regions and the gallery on real slides, and the cost of a report. See docs/method.md.

    python benchmarks/regions.py SLIDE... --out DIRECTORY

For each slide it writes the gallery and a picture of the main figures, which for the node is
docs/images/node.jpg. Cells are cached first, so their detection is not timed.
"""

import time
from pathlib import Path

import click
import numpy as np
import shapely
from cell_types import GERMINAL_CENTRES_PX
from PIL import Image, ImageOps

from qulymph.pipeline.pipeline import Pipeline
from qulymph.reporting.cell_regions import ATYPICAL_CLASS
from qulymph.reporting.explanation import explain_slide
from qulymph.reporting.figures import SlideFigures
from qulymph.reporting.writer import write_results
from qulymph.slides.slide import open_slide

NODE_STEM = "node_with_follicles_20x"
GLAND_AXIS_PX = shapely.LineString([(3180, 5840), (3250, 5980), (3290, 6140)])
"""Along the node's metastatic gland (model-labelled)."""
PANEL_PX = 560, 640


def score_node(regions, mpp):
    """Print which regions cover the gland, and how many germinal centres meet a hot spot."""
    gland_um = shapely.transform(GLAND_AXIS_PX, lambda points: points * mpp)
    for number, region in enumerate(regions, 1):
        if covered := (region.polygon_um & gland_um).length / gland_um.length:
            print(f"  Region {number} ({region.class_name}) covers {covered:.0%} of the gland")
    hot_spots_um = shapely.union_all(
        [region.polygon_um for region in regions if region.class_name != ATYPICAL_CLASS]
    )
    circles_um = np.array(GERMINAL_CENTRES_PX) * mpp[0]
    is_hit = shapely.dwithin(hot_spots_um, shapely.points(circles_um[:, :2]), circles_um[:, 2])
    print(f"  Hot spots overlap {is_hit.sum()} of {len(is_hit)} germinal centres")


def compose_picture(figures, explanation):
    """Return the compartment map beside a close-up, a counted field, the regions and a heatmap."""
    follicle_summary = explanation.architecture.follicle_summary
    panels = [figures.render_close_up(1, region) for region in explanation.regions[:1]]
    panels += [
        figures.render_field(follicle, follicle_summary.counted_type_names)
        for follicle in follicle_summary.counted_follicles[:1]
    ]
    panels += [figures.render_region_map(), figures.render_cell_heatmaps()[2]]
    width, height = PANEL_PX
    picture = Image.new("RGB", (4 * width + 20, 2 * height), "white")
    compartment_map = figures.render_compartment_map(explanation.architecture)
    picture.paste(ImageOps.contain(Image.fromarray(compartment_map.image), (2 * width, 2 * height)))
    for index, panel in enumerate(panels):
        row, column = divmod(index, 2)
        position = 2 * width + 10 + column * (width + 10), row * height
        picture.paste(ImageOps.contain(Image.fromarray(panel.image), PANEL_PX), position)
    return ImageOps.contain(picture, (1600, 1600), Image.Resampling.LANCZOS)


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--out", "output_directory", required=True, type=click.Path(path_type=Path))
def main(paths, output_directory):
    pipeline = Pipeline.load(device="cpu")
    for path in paths:
        with open_slide(path) as slide:
            analysis = pipeline.analyse_slide(slide)
            explanation = explain_slide(pipeline, analysis, None, None)
            start = time.process_time()
            write_results(pipeline, analysis, path.name, output_directory / path.stem)
            seconds = (time.process_time() - start) / analysis.tissue.area_mm2
            print(f"{path.name}: all outputs take {seconds:.2f} CPU s per mm²")
            for number, region in enumerate(explanation.regions, 1):
                print(f"  {number}. {region.class_name}: {region.description.split('. ')[0]}")
            if path.stem == NODE_STEM:
                score_node(explanation.regions, slide.mpp)
            figures = SlideFigures(analysis, explanation, "qulymph, for research only")
            picture = compose_picture(figures, explanation)
            picture.save(output_directory / f"{path.stem}.jpg", quality=80, optimize=True)
            if explanation.gallery:
                gallery = Image.fromarray(figures.render_gallery().image)
                gallery.save(output_directory / f"{path.stem}-gallery.jpg", quality=90)


if __name__ == "__main__":
    main()
