"""The manual's links lead somewhere, and the README leads to every page."""

import re

import pytest

from tests.docs.pages import PAGES, name_of


def prose(page):
    """Without code blocks, in which a comment looks like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    def leads(target, anchor):
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads(*link)] == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    listed = {target for target, _ in links(readme)}
    assert pages
    assert [name_of(page) for page in pages if page.resolve() not in listed] == []
