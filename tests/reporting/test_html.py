import re
import shutil

import pytest
from factories import add_corrections
from PIL import Image
from playwright.sync_api import sync_playwright

import qulymph
from qulymph.data.synthetic.rendering import save_slide

A4_CONTENT_PX = {"width": round(182 / 25.4 * 96), "height": round(267 / 25.4 * 96)}
FIND_OVERFLOW = """height => [...document.querySelectorAll("td, th, tr, p, li, figure")]
    .filter(element => {
        const box = element.getBoundingClientRect();
        return box.right > innerWidth + 1 || box.height > height
            || element.scrollWidth > element.clientWidth + 1;
    }).map(element => element.textContent)"""


@pytest.fixture(scope="module")
def page():
    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable_path:
        pytest.skip("needs Chromium or Chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path)
        yield browser.new_page(viewport=A4_CONTENT_PX)


def test_report_embeds_every_image_and_states_its_limits(demo):
    text = demo.report.read_text(encoding="utf-8")
    url_prefixes = re.findall(r'(?:src|href)="([^"]{1,5})', text)
    assert len(url_prefixes) >= 10
    assert set(url_prefixes) == {"data:", "#"}
    for phrase in "research only", "not a grade", "synthetic", "Top 25%":
        assert phrase in text


def test_demo_report_has_every_section_in_reading_order(demo):
    text = demo.report.read_text(encoding="utf-8")
    expected = ["Findings", "Proposed regions", "Follicles", "Gallery", "Slide quality"]
    assert re.findall("<h2>(.*?)</h2>", text)[:5] == expected
    assert text.index(demo.summary["subtype"]) < text.index('alt="Compartments"')


def test_report_with_many_classes_fits_a4_and_saves_figures(page, node, pixels, tmp_path):
    slide = tmp_path / "a.tif"
    save_slide(slide, pixels[300:830, 300:830])
    centres_px = node.centres_um / 0.5 - 300
    centres_px = centres_px[((centres_px > 20) & (centres_px < 510)).all(1)]
    names = [f"<b>Lymphoplasmazytoid{'x' * 30} λ {index}" for index in range(12)]
    for name, centre_px in zip(names, centres_px, strict=False):
        add_corrections(tmp_path, slide, [centre_px], name)
    (result,) = qulymph.annotate(slide, out=tmp_path)

    page.goto(result.report.as_uri())
    with page.expect_download() as download:
        page.get_by_text("Save", exact=True).first.click()
    width, height = Image.open(download.value.path()).size
    assert download.value.suggested_filename.endswith(".jpg")
    assert height > 1.05 * width  # The slide is square, and its legend is below it.

    page.emulate_media(media="print")
    assert page.evaluate(FIND_OVERFLOW, A4_CONTENT_PX["height"]) == []
    assert set(names) < set(page.locator("th").all_inner_texts())
