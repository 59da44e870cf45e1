"""The manual's links lead somewhere, and the README leads to an index of every page."""

import re

import pytest

from tests.docs.pages import DOCS, PAGES, name_of
from tests.support import ROOT

INDEX = DOCS / "README.md"
OTHERS = [ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md")]


def prose(page):
    """Without code blocks, in which a comment looks like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *OTHERS], ids=name_of)
def test_links_lead_somewhere(page):
    def leads(target, anchor):
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads(*link)] == []


def test_the_readme_leads_to_an_index_of_every_page():
    assert INDEX.resolve() in {target for target, _ in links(ROOT / "README.md")}
    listed = {target for target, _ in links(INDEX)} | {INDEX.resolve()}
    assert [name_of(page) for page in [*PAGES, *OTHERS] if page.resolve() not in listed] == []
