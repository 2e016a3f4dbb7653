"""The map's page in Chromium. The tests share one browser and one server."""

import json
import re
import shutil
import time
from collections import Counter

import numpy as np
import pytest
import shapely
from factories import add_corrections
from playwright.sync_api import expect, sync_playwright
from project_files import create_builder, create_metadata, write_project

import qulymph
from qulymph.backend.workspace import PluginWorkspace
from qulymph.cellmap.session import MapSession
from qulymph.pipeline.pipeline import Pipeline
from qulymph.qupath.entries import read_entries
from qulymph.storage.settings import load_corrections
from qulymph.workspace.project import create_entry_slide

pytestmark = pytest.mark.xdist_group("cellmap")

PAGE_SIZE = 48
TIMEOUT_MS = 60_000
DEFAULT_ZOOM = 0.92
LEFT_HALF = (-0.03, 0.5)
RIGHT_HALF = (0.5, 1.03)
FULL_WIDTH = (-0.03, 1.03)


def wait_until(page, predicate):
    """Process the events of `page` until `predicate` returns true."""
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not predicate():
        assert time.monotonic() < deadline
        page.wait_for_timeout(20)


class MapPage:
    """One browser tab. Positions on the map are in the unit square of the embedding."""

    def __init__(self, page, url):
        self.page = page
        self.url = url
        with page.expect_response("**/layout") as response:
            page.goto(url)
        self.layout = response.value.json()
        expect(page.locator("#summary")).to_contain_text("labelled")

    def to_screen_px(self, x, y):
        box = self.page.locator("#map").bounding_box()
        scale = DEFAULT_ZOOM * min(box["width"], box["height"])
        return (
            box["x"] + box["width"] / 2 + (x - 0.5) * scale,
            box["y"] + box["height"] / 2 + (y - 0.5) * scale,
        )

    def drag_lasso(self, x_range, y_range=FULL_WIDTH):
        """Drag around a rectangle, and return the number of included cells afterwards."""
        left, top = self.to_screen_px(x_range[0], y_range[0])
        right, bottom = self.to_screen_px(x_range[1], y_range[1])
        self.page.mouse.move(left, top)
        self.page.mouse.down()
        for corner in (right, top), (right, bottom), (left, bottom):
            self.page.mouse.move(*corner)
        self.page.mouse.up()
        return int(self.page.inner_text("#selection-count").split()[0].replace(",", ""))

    def find_isolated_cell(self, slide_index):
        """Return the index and screen position of the slide's cell farthest from any other."""
        points = np.c_[self.layout["x"], self.layout["y"]]
        distances = np.sort(np.linalg.norm(points[:, None] - points, axis=2))[:, 1]
        index = int((distances * np.equal(self.layout["slideIndices"], slide_index)).argmax())
        return index, self.to_screen_px(*points[index])

    def get_position_px(self, index):
        mpp = self.layout["slides"][self.layout["slideIndices"][index]]["mpp"]
        return np.array([self.layout["xUm"][index], self.layout["yUm"][index]]) / mpp

    def list_gallery_cells(self):
        """Wait for the gallery to load, and return the indices of its cells."""
        expect(self.page.locator("#gallery")).to_have_attribute("aria-busy", "false")
        return self.page.locator(".thumbnail").evaluate_all(
            "thumbnails => thumbnails.map(thumbnail => Number(thumbnail.dataset.cellIndex))"
        )

    def get_thumbnail(self, index):
        return self.page.locator(f'[data-cell-index="{index}"] .toggle')

    def label_selection(self, class_name):
        self.page.locator("#classes").get_by_role("button", name=class_name, exact=True).click()
        self.expect_text("#status", f" as {class_name} on ")

    def read_legend(self, mode):
        self.page.select_option("#colour-mode", mode)
        rows = [row.rsplit(": ", 1) for row in self.page.locator("#legend div").all_inner_texts()]
        return {name: int(count) for name, count in rows}

    def expect_text(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)


@pytest.fixture(scope="module")
def browser_context():
    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable_path:
        pytest.skip("needs Chromium or Chrome")
    with sync_playwright() as playwright:
        expect.set_options(timeout=TIMEOUT_MS)
        browser = playwright.chromium.launch(executable_path=executable_path)
        yield browser.new_context(viewport={"width": 1280, "height": 650})


@pytest.fixture
def open_map(browser_context):
    """Opens a URL in a new tab. At teardown, no tab may have had an error or left its server."""
    map_pages = []
    faults = []

    def open_url(url):
        page = browser_context.new_page()
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request))
        page.on("pageerror", lambda error: "QuPath" in error.message or faults.append(error))
        map_pages.append(MapPage(page, url))
        return map_pages[-1]

    yield open_url
    for map_page in map_pages:
        map_page.page.close()
    assert not faults


@pytest.fixture
def map_page(open_map, server):
    return open_map(server.url)


@pytest.fixture
def count_labels(results_directory):
    """Returns the number of active corrections by label."""
    return lambda: Counter(item.label for item in load_corrections(results_directory).list_active())


def test_undo_leaves_the_labels_of_an_earlier_map(open_map, map_slides, tmp_path):
    with qulymph.cell_map(map_slides[1], results=tmp_path) as server:
        earlier_page = open_map(server.url)
        label_count = earlier_page.drag_lasso(FULL_WIDTH)
        earlier_page.list_gallery_cells()
        earlier_page.label_selection("RM")
    with qulymph.cell_map(map_slides[0], results=tmp_path) as server:
        map_page = open_map(server.url)
        expect(map_page.page.locator("#undo")).to_be_disabled()
        map_page.page.keyboard.press("Control+z")
        cell_count = map_page.drag_lasso(FULL_WIDTH)
        map_page.list_gallery_cells()
        map_page.label_selection("CC")
        map_page.expect_text("#undo", f"Undo {cell_count} cells as CC on a.tif")
    labels = Counter(item.label for item in load_corrections(tmp_path).list_active())
    assert labels == {"RM": label_count, "CC": cell_count}
    earlier_page.expect_text("#warning", "qulymph has stopped")


def test_a_held_shortcut_undoes_one_labelling_and_redo_restores_it(
    map_page, open_map, count_labels
):
    page = map_page.page
    left_count = map_page.drag_lasso(LEFT_HALF)
    map_page.label_selection("CC")
    right_count = map_page.drag_lasso(RIGHT_HALF)
    map_page.label_selection("RM")
    expect(open_map(map_page.url).page.locator("#undo")).to_be_disabled()

    page.reload()
    map_page.expect_text("#undo", f"Undo {right_count} cells as RM on ")
    page.keyboard.down("Control")
    page.keyboard.down("z")
    map_page.expect_text("#status", f"Undid {right_count} cells as RM on ")
    for _ in range(5):
        page.keyboard.down("z")  # Sends a repeated keydown event.
    page.keyboard.up("z")
    page.keyboard.up("Control")
    map_page.expect_text("#selection-count", f"{right_count} selected")
    map_page.list_gallery_cells()
    assert count_labels() == {"CC": left_count}

    page.click("#redo")
    map_page.expect_text("#status", f"Redid {right_count} cells as RM on ")
    assert count_labels() == {"CC": left_count, "RM": right_count}


def test_paging_displays_every_selected_cell(map_page):
    page = map_page.page
    cell_count = map_page.drag_lasso(FULL_WIDTH)
    assert cell_count == len(map_page.layout["x"]) > 2 * PAGE_SIZE
    displayed_indices = map_page.list_gallery_cells()
    map_page.expect_text("#page-range", f"1 to {PAGE_SIZE} of {cell_count}")
    map_page.expect_text("#target-caution", f"{cell_count - PAGE_SIZE} not yet seen")
    while page.is_enabled("#next-page"):
        page.click("#next-page")
        displayed_indices += map_page.list_gallery_cells()
    assert sorted(displayed_indices) == list(range(cell_count))
    expect(page.locator("#target-caution")).to_be_empty()


def test_labels_can_be_restricted_to_the_cells_seen(map_page, count_labels):
    cell_count = map_page.drag_lasso(FULL_WIDTH)
    first_indices = map_page.list_gallery_cells()
    map_page.page.check("#only-seen")
    map_page.label_selection("LBC")
    assert count_labels() == {"LBC": PAGE_SIZE}
    map_page.expect_text("#selection-count", f"{cell_count - PAGE_SIZE} selected")
    assert not set(first_indices) & set(map_page.list_gallery_cells())


def test_hover_and_click_show_the_slide_and_position(map_page):
    page = map_page.page
    index, screen_px = map_page.find_isolated_cell(slide_index=1)
    page.mouse.move(*screen_px)
    map_page.expect_text("#tooltip", "b &amp; c.tif")
    description = page.inner_text("#tooltip")
    position_px = re.search(r"\(x (\d+), y (\d+) px\)", description).groups()
    assert np.allclose(np.array(position_px, int), map_page.get_position_px(index), atol=0.51)
    page.mouse.click(*screen_px)
    expect(page.locator("#context-description")).to_have_text(description)

    page.keyboard.press("Escape")
    map_page.drag_lasso(FULL_WIDTH)
    index = map_page.list_gallery_cells()[0]
    map_page.get_thumbnail(index).hover()
    slide = map_page.layout["slides"][map_page.layout["slideIndices"][index]]
    map_page.expect_text("#tooltip", slide["name"])


def test_a_click_sends_the_cell_to_qupath(open_map, map_slides, tmp_path):
    builder = create_builder(map_slides[1].as_uri()) | create_metadata(130, 130)
    project_path = write_project(tmp_path, [builder])
    slide = create_entry_slide(project_path, read_entries(project_path)[0])
    slide.add_analysed_region(shapely.box(0, 0, 130, 130))
    workspace = PluginWorkspace([slide], project_path, send_callback=None)
    target_file = tmp_path / "target.json"
    with MapSession.from_workspace(workspace, Pipeline.load()).start_server(target_file) as server:
        map_page = open_map(server.url)
        index, screen_px = map_page.find_isolated_cell(slide_index=0)
        map_page.page.mouse.click(*screen_px)
        map_page.expect_text("#status", "QuPath did not show the cell")
        assert not target_file.exists()

        map_page.page.keyboard.press("Escape")
        map_page.page.mouse.click(*screen_px)
        wait_until(map_page.page, target_file.exists)
        target = json.loads(target_file.read_text())
        target_file.unlink()  # The plugin's acknowledgement.
        map_page.expect_text("#status", "QuPath is going to the cell.")
    assert target["entryId"] == "1"
    assert np.allclose([target["x"], target["y"]], map_page.get_position_px(index), atol=0.2)


def test_a_double_click_on_a_class_is_undone_in_one_step(map_page, count_labels):
    cell_count = map_page.drag_lasso(LEFT_HALF)
    map_page.page.get_by_role("button", name="LBC", exact=True).dblclick()
    map_page.expect_text("#summary", f"; {cell_count} labelled")
    assert count_labels() == {"LBC": cell_count}
    map_page.page.click("#undo")
    map_page.expect_text("#summary", "; 0 labelled")
    assert not count_labels()


def test_exclusions_are_reversible_and_survive_other_actions(map_page, results_directory):
    page = map_page.page
    cell_count = map_page.drag_lasso(FULL_WIDTH)
    index = map_page.list_gallery_cells()[0]
    thumbnail = map_page.get_thumbnail(index)

    def expect_exclusion():
        map_page.expect_text("#selection-count", f"{cell_count - 1} selected, 1 excluded")
        expect(thumbnail).to_have_attribute("aria-pressed", "true")

    thumbnail.click()
    expect_exclusion()
    thumbnail.click()
    expect(page.locator("#selection-count")).to_have_text(f"{cell_count} selected")
    thumbnail.dblclick()
    expect_exclusion()
    page.keyboard.down("Shift")
    map_page.drag_lasso(FULL_WIDTH)
    page.keyboard.up("Shift")
    expect_exclusion()
    page.mouse.click(*map_page.to_screen_px(1.1, 0.5))
    map_page.drag_lasso((1.1, 1.2))
    page.mouse.click(*map_page.find_isolated_cell(slide_index=0)[1])
    expect(page.locator("#context")).to_be_visible()
    page.keyboard.press("Escape")
    expect_exclusion()
    assert map_page.drag_lasso(LEFT_HALF) < cell_count - 1
    page.click("#previous-selection")
    expect_exclusion()
    page.reload()
    expect_exclusion()

    map_page.label_selection("CC")
    map_page.expect_text("#summary", f"; {cell_count - 1} labelled")
    slide_name = map_page.layout["slides"][map_page.layout["slideIndices"][index]]["name"]
    corrections = load_corrections(results_directory).list_active()
    positions_px = [(item.x, item.y) for item in corrections if item.slide_name == slide_name]
    assert np.linalg.norm(positions_px - map_page.get_position_px(index), axis=1).min() > 1
    assert map_page.drag_lasso(FULL_WIDTH) == cell_count - 1
    page.click("#include-all")
    expect(page.locator("#selection-count")).to_have_text(f"{cell_count} selected")


def test_a_click_during_loading_excludes_the_displayed_cell(map_page):
    page = map_page.page
    map_page.drag_lasso(FULL_WIDTH)
    first_indices = map_page.list_gallery_cells()
    delayed_routes = []
    page.route("**/gallery", lambda route: delayed_routes.append(route), times=1)
    page.click("#next-page")
    wait_until(page, lambda: delayed_routes)
    page.locator(".toggle").nth(5).click()
    delayed_routes[0].continue_()
    assert not set(map_page.list_gallery_cells()) & set(first_indices)
    expect(page.locator('[aria-pressed="true"]')).to_have_count(0)
    page.click("#previous-page")
    expect(map_page.get_thumbnail(first_indices[5])).to_have_attribute("aria-pressed", "true")
    expect(page.locator('[aria-pressed="true"]')).to_have_count(1)


def test_confidence_is_the_classifiers(map_page, map_slides, results_directory):
    def retrain_model():
        model = qulymph.retrain(map_slides, results=results_directory).model
        map_page.expect_text("#summary", f"types by {model.folder.name}")

    no_confidence = {"None (by shape, or the only class)": len(map_page.layout["x"])}
    label_count = map_page.drag_lasso(LEFT_HALF, LEFT_HALF)
    map_page.label_selection("LBC")
    assert map_page.read_legend("confidence") == no_confidence
    retrain_model()
    assert map_page.read_legend("type")["LBC"] >= label_count
    assert map_page.read_legend("confidence") == no_confidence

    map_page.drag_lasso(RIGHT_HALF, RIGHT_HALF)
    map_page.label_selection("CC")
    retrain_model()
    legend = map_page.read_legend("confidence")
    assert legend["Above 90%"] > 0
    map_page.drag_lasso(FULL_WIDTH)
    map_page.label_selection("RM")
    assert map_page.read_legend("confidence") == legend


def test_the_page_follows_a_retraining(map_page, map_slides, results_directory):
    page = map_page.page
    class_name = "<b>Blast</b>"
    types_by_shape = map_page.read_legend("type")
    map_page.drag_lasso(LEFT_HALF)
    map_page.list_gallery_cells()
    page.check("#only-seen")
    page.fill("#class-name", class_name)
    page.press("#class-name", "Enter")
    map_page.expect_text("#legend", f"{class_name}: {PAGE_SIZE}")

    model = qulymph.retrain(map_slides, results=results_directory).model
    map_page.expect_text("#status", f"The types now come from {model.folder.name}.")
    results = qulymph.annotate(map_slides, out=results_directory)
    expected_counts = +sum((Counter(item.summary["cell_types"]) for item in results), Counter())
    assert expected_counts[class_name] > PAGE_SIZE
    assert map_page.read_legend("type") == expected_counts != types_by_shape
    page.reload()
    map_page.expect_text("#summary", f"types by {model.folder.name}")
    assert map_page.read_legend("type") == expected_counts


def test_the_page_follows_corrections_made_elsewhere(map_page, map_slides, results_directory):
    positions_px = [map_page.get_position_px(index) for index in (0, 1)]
    add_corrections(results_directory, map_slides[0], positions_px[:1], None, "deleted")
    add_corrections(results_directory, map_slides[0], positions_px[1:], "CC")
    remaining_count = len(map_page.layout["x"]) - 1
    map_page.expect_text("#summary", f"{remaining_count} cells; 1 labelled")
    assert map_page.drag_lasso(FULL_WIDTH) == remaining_count
    map_page.expect_text("#target-caution", "replaces 1 label")
