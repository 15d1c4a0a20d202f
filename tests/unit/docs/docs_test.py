"""The generated reference is current, and the pages link only to what exists."""

import re
from pathlib import Path

import pytest

from reference import reference

PAGES = sorted([*Path().glob("*.md"), *Path("docs").rglob("*.md")])


def test_the_rule_reference_is_current():
    advice = "Run: tools/bazel run //tools/dev/reference"
    assert reference.PAGE.read_text() == reference.page(Path()), advice


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_between_pages_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w/.-]+\.md)?(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = re.findall(r"^#+ (.*)$", text, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"
