"""The reference's generated tables agree with the code."""

import dataclasses
import re
from operator import itemgetter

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


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings.md", set(ProxySettings.model_fields)),
        ("metrics.md", {field.name for field in dataclasses.fields(Stats)}),
    ],
    ids=["settings", "stats"],
)
def test_every_name_is_described(page, names):
    assert names
    assert names - described(page) == set(), "give these a docstring, and run `make docs`"


@pytest.mark.parametrize("command", typer.main.get_command(app).commands.items(), ids=itemgetter(0))
def test_every_option_is_listed_under_its_command_and_has_help(command):
    name, command = command
    (section,) = re.findall(
        rf"^## weaver {name}\b(.*?)^(?:##|<!--)", read("commands.md"), re.S | re.M
    )
    options = {flag for param in command.params for flag in param.opts if flag.startswith("-")}
    assert options
    assert options - set(re.findall(r"`([^`]+)`", section)) == set()
    assert [param.name for param in command.params if not param.help] == []
