"""Rewrite the tables in docs/reference from the code: `python docs/generate.py`.

A table stands between `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is in SECTIONS.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer

from weaver import Stats, Weaver
from weaver.cli import app
from weaver.core.spec import Rules
from weaver.formats import terms
from weaver.planner.stats import Arm
from weaver.settings import ProxySettings, Settings
from weaver.telemetry.metrics import Metrics

REFERENCE = Path(__file__).parent / "reference"
MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


def shown(default: object) -> str:
    """A default that means "not set" is left blank."""
    if default in (None, "", ()):
        return ""
    if isinstance(default, bool):
        return "on" if default else "off"
    return str(default.value if isinstance(default, Enum) else default).removesuffix(".0")


def settings(proxy_only: bool) -> str:
    rows = [
        (f"`{name}`", shown(field.default), field.description or "")
        for name, field in ProxySettings.model_fields.items()
        if (name not in Settings.model_fields) == proxy_only
    ]
    return table(("setting", "default", "meaning"), rows)


def commands() -> str:
    """Only the options' names, since `--help` describes them."""
    group: Any = typer.main.get_command(app)
    parts = []
    for name, command in group.commands.items():
        options = [param for param in command.params if param.param_type_name == "option"]
        names = ", ".join(f"`{flag}`" for option in options for flag in option.opts)
        arguments = [param.name.upper() for param in command.params if param not in options]
        usage = " ".join(["weaver", name, *arguments])
        parts += [f"## {usage}\n", f"{command.help}\n", f"Options: {names}.\n"]
    return "\n".join(parts)


def fields(kind: type) -> str:
    """Python does not keep an attribute's docstring, so it is read from the source."""
    (source,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(source, ast.ClassDef)
    rows = [
        (
            f"`{ast.unparse(field.target)}`",
            ast.literal_eval(after.value) if isinstance(after, ast.Expr) else "",
        )
        for field, after in pairwise([*source.body, None])
        if isinstance(field, ast.AnnAssign)
    ]
    return table(("field", "meaning"), rows)


def metrics() -> str:
    """A counter of a `Stats` field is described by that field."""
    rows, mirrored = [], []
    for family in Metrics(Weaver().stats, {}).registry.collect():
        name = f"`{family.name}_total`" if family.type == "counter" else f"`{family.name}`"
        if family.name.removeprefix("weaver_") in Stats.__dataclass_fields__:
            mirrored.append(name)
        elif family.name.startswith("weaver_"):
            rows.append((name, family.documentation))
    rows.append((", ".join(mirrored), "The `Stats` fields of the same names."))
    return table(("metric", "meaning"), rows)


def figures(rules: Rules) -> dict[str, str]:
    """By the settings that replace them."""
    named = {
        "`min_cached_tokens`": rules.minimum,
        "`block_size`": rules.step,
        "`cache_seconds`": rules.seconds,
        "`cached_price`": rules.read,
        "`write_price`": rules.write,
        "`write_seconds`": rules.delay,
        "markers": rules.markers,
    }
    return {name: f"{figure:,g}" for name, figure in named.items()}


def hosted_terms() -> str:
    """Each API's usual terms, and then what differs for each model."""
    usual = {kind: figures(rules) for kind, rules in terms.PROVIDERS.items()}
    apis = [(f"`{kind}`", *own.values()) for kind, own in usual.items()]
    models = []
    for row in terms.TABLE:
        names = ", ".join(f"`{name}`" for name in row.models.split())
        own = figures(row.rules)
        changes = [f"{term} {own[term]}" for term in own if own[term] != usual[row.kind][term]]
        models.append((f"`{row.kind}`", names, "; ".join(changes) or "none"))
    sources = ", ".join(f"[{name}]({url})" for name, url in terms.SOURCES.items())
    dates = " and ".join(sorted({row.date for row in terms.TABLE}))
    parts = (
        table(("API", *usual["openai"]), apis),
        table(("API", "models", "changes"), models),
        f"Sources, read on {dates}: {sources}.\n",
    )
    return "\n".join(parts)


SECTIONS: dict[str, Callable[[], str]] = {
    "settings": lambda: settings(proxy_only=False),
    "proxy_settings": lambda: settings(proxy_only=True),
    "commands": commands,
    "stats": lambda: fields(Stats),
    "arm": lambda: fields(Arm),
    "metrics": metrics,
    "hosted_terms": hosted_terms,
}


def rewritten(text: str) -> str:
    return MARKED.sub(lambda found: f"{found[1]}\n{SECTIONS[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    for page in REFERENCE.glob("*.md"):
        page.write_text(rewritten(page.read_text("utf-8")), "utf-8")
