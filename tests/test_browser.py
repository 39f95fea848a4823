"""The smoke study's MLflow UI and report in headless Chromium. SYN2REAL_SCREENSHOTS names a screenshot directory."""

import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import SEVEN_MIXES, SMOKE_STUDY
from playwright.sync_api import expect, sync_playwright
from servers import run_ui_server

import syn2real
from syn2real.tracking.store import create_client

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        # Only loopback resolves, so a page that depends on the network fails.
        resolver_rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[resolver_rules, "--no-proxy-server"])
        yield open_page(browser)


def open_page(browser):
    """Each page has its own local storage, in which the UI keeps its last view."""
    page = browser.new_page(viewport={"width": 1680, "height": 1050})
    page.set_default_timeout(TIMEOUT_MS)
    return page


def find_chart(page, title):
    return page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text=title).first


def save_screenshot(page, name):
    if directory := os.environ.get("SYN2REAL_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(directory) / f"{name}.png", mask=[page.get_by_text("file:///")], mask_color="white")


def test_mlflow_ui_compares_mixes_and_shows_datasets_samples_and_models(smoke_study_directory, page, capsys):
    syn2real.study(SMOKE_STUDY, smoke_study_directory)
    charts_fragment = capsys.readouterr().out.split("/#")[-1].strip()
    generator_run = create_client().get_run(create_client().get_model_version("smoke-unet-cone", 1).run_id).info
    with run_ui_server() as url:
        page.goto(f"{url}/#{charts_fragment}")
        expect(find_chart(page, "test/aupc").locator(".barlayer .point")).to_have_count(7)
        curves = find_chart(page, "test/curve/precision_by_iou_percent")
        for mix in SEVEN_MIXES:
            expect(curves.get_by_text(re.compile(f"^{re.escape(mix)}, seed 0"))).to_be_attached()
        expect(curves.locator(".scatterlayer .js-line")).to_have_count(2 * 7)  # raw, and smoothed by 0
        page.get_by_role("button", name="Close", exact=True).last.click()  # the assistant's panel
        save_screenshot(page, "mlflow-mixes")
        page.get_by_text("Generators (lower is better)").evaluate("heading => heading.scrollIntoView()")
        expect(find_chart(page, "headline/fid").locator(".barlayer .point")).to_have_count(3)

        page = open_page(page.context.browser)
        page.goto(f"{url}/#/experiments/{generator_run.experiment_id}/runs?workflowType=machine_learning")
        page.get_by_role("button", name="Close", exact=True).last.click()
        page.get_by_test_id("datasets-select-dropdown").click()
        page.get_by_role("option", name=re.compile(r"^Original \(")).click()
        page.keyboard.press("Escape")
        for mix in sorted(SEVEN_MIXES, key=lambda mix: "Original" in mix):
            expect(page.get_by_role("link", name=f"{mix}, seed 0", exact=True)).to_have_count(int("Original" in mix))
        save_screenshot(page, "mlflow-datasets")

        run_path = f"experiments/{generator_run.experiment_id}/runs/{generator_run.run_id}"
        page.goto(f"{url}/#/{run_path}?workflowType=machine_learning")
        expect(page.locator("img[src*='samples.png']")).to_have_js_property("naturalWidth", 268)  # four chips
        save_screenshot(page, "mlflow-samples")
        page.get_by_role("tab", name="Model metrics").click()
        page.get_by_placeholder("Search metric charts").fill("samples")
        expect(page.locator("img[src^='blob:']").first).to_be_attached()

        page.goto(f"{url}/#/models/smoke-DDPM-DDIM-Original/versions/1?workflowType=machine_learning")
        for text in ("small detector of cone. Data: simulated", "test/box_ap50", "Inputs (1)", "Outputs (13)"):
            expect(page.get_by_text(text).first).to_be_attached()
        page.get_by_text("Inputs (1)").click()
        save_screenshot(page, "mlflow-models")


def test_report_is_self_contained(smoke_study_directory, page, tmp_path):
    page.goto(Path(shutil.copy(smoke_study_directory / "report.html", tmp_path)).as_uri())
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert (len(widths), min(widths) > 0) == (16, True)
    assert page.locator(".verdicts td:first-child").all_inner_texts() == SEVEN_MIXES[1:]
