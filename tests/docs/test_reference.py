"""The reference's generated tables agree with the code."""

import dataclasses
import re

import pytest
import typer

from docs import generate
from tests.docs.pages import PAGES, name_of
from weaver import Stats
from weaver.cli import app
from weaver.settings import ProxySettings


def described(page):
    """The exact names in the first cells of the table rows whose last cell has words."""
    rows = re.findall(r"^\| (`.*?) \|(?:.*\|)? +[^\s\[|][^|]*\|$", read(page), re.M)
    return {name for cell in rows for name in re.findall(r"`([^`]+)`", cell)}


def read(page):
    return (generate.REFERENCE / page).read_text("utf-8")


def test_no_page_is_out_of_date():
    texts = {name_of(page): page.read_text("utf-8") for page in PAGES if "reference" in page.parts}
    marked = [found[2] for text in texts.values() for found in generate.MARKED.finditer(text)]
    assert sorted(marked) == sorted(generate.SECTIONS)
    stale = [name for name, text in texts.items() if generate.rewritten(text) != text]
    assert stale == [], "run `make docs`"


def options():
    commands = typer.main.get_command(app).commands.values()
    return {name for c in commands for p in c.params for name in p.opts if name.startswith("-")}


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings.md", set(ProxySettings.model_fields)),
        ("metrics.md", {field.name for field in dataclasses.fields(Stats)}),
        ("commands.md", options()),
    ],
    ids=["settings", "stats", "options"],
)
def test_every_name_is_described(page, names):
    assert names
    assert names - described(page) == set(), "give these a docstring or help, and run `make docs`"
