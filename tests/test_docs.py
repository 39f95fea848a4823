"""The manual's examples run, and its links resolve."""

import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_api_page_examples_run_in_order(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    blocks, namespace = re.findall(r"```(?:python|yaml)\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S), {}
    for block in blocks:
        if file_name := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            Path(file_name[1]).write_text(block)
        else:
            exec(block, namespace)
    assert len(blocks) == 6
    assert namespace["contacts_csv"].read_text().startswith("image,class,score")
    assert namespace["prediction"].contacts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
