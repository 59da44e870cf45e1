"""The manual's pages, and the samples in them."""

from tests.support import ROOT, blocks

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def cases(found):
    """Given no cases, pytest would skip the test and not fail it."""
    found = list(found)
    assert found, "the manual has nothing for this test to check"
    return found


def samples(language):
    return cases(sample for page in PAGES for sample in blocks(page, language))
