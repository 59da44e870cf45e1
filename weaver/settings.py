"""All settings, and their one loader. docs/reference/settings.md is generated from this file."""

import dataclasses
import difflib
import functools
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from weaver.core.policies import PolicyName
from weaver.core.spec import Cost, Rules
from weaver.errors import SettingsError, WeaverError, first_line
from weaver.formats.terms import PROVIDERS, Terms, doubt, terms_of
from weaver.support.encoding import read_text
from weaver.support.faults import logger

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20
MAX_REPLICAS = 1024
_SERVERS = "redis", "rediss", "valkey", "valkeys"
STORE_SCHEMES = (*(f"{name}{way}://" for name in _SERVERS for way in ("", "+sentinel")), "unix://")
_OTHER_VARIABLES = re.compile(r"CONFIG|API_KEY|TEST_.*|(.*_)?(SERVICE_(HOST|PORT).*|PORT(_\d.*)?)")
"""Those that are no settings. Kubernetes sets the last kind for a service that is named weaver."""

S = TypeVar("S", bound="Settings")


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _fold(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _path_as_name(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _scorer(value: object) -> object:
    return _path_as_name(value) or None if isinstance(value, str | os.PathLike) else value


def _excerpt(value: Any, as_share: ValidatorFunctionWrapHandler) -> Any:
    try:
        return as_share(_fold(value))
    except ValidationError:
        raise ValueError("it should be auto, or a share above 0 and up to 1") from None


def _retention(value: object) -> object:
    return "all" if _fold(value) in ("all", "none") else value


def _engine(value: str) -> str:
    if terms := terms_of(value := value.strip()):
        return f"{terms.kind}:{terms.model}".removesuffix(":")
    if value and not re.match(r"https?://[^/\s]", value.lower()):
        names = ", ".join(PROVIDERS)
        raise ValueError(f"it should be a server's URL, or one of {names}, with or without :MODEL")
    return value


def endpoints(value: str) -> list[str]:
    """A path may have a comma of its own."""
    return [part.strip() for part in re.split(r",(?=\s*+@?\w++://)", value)] if value else []


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _endpoints(value: str) -> str:
    if _fold(value) == "auto":
        return "auto"
    for part in (parts := endpoints(value.strip())):
        if not re.fullmatch(r"@?(tcp://[^\s*,]+:\d{1,5}|ipc://.+)", part):
            raise ValueError("it should be an address such as tcp://127.0.0.1:5557")
    if len({*parts}) < len(parts):
        raise ValueError("an address stands twice")
    return ",".join(parts)


def _split(value: object) -> object:
    """A list in a variable has commas between its parts."""
    return [*filter(None, map(str.strip, value.split(",")))] if isinstance(value, str) else value


def _one_or_several(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, names))))


def _replicas(value: object) -> object:
    value = int(value) if isinstance(value, str) and value.strip().isdecimal() else _split(value)
    if type(value) is int:
        if not 1 <= value <= MAX_REPLICAS:
            raise ValueError(f"it should be from 1 to {MAX_REPLICAS}")
        return [str(number) for number in range(value)]
    if isinstance(value, list | tuple) and len({*map(str, value)}) < len(value):
        raise ValueError("a name stands twice")
    return value


def _own_port(value: object) -> object:
    """For a service that is named weaver, Kubernetes puts a URL in WEAVER_PORT."""
    return 8080 if str(value).startswith("tcp://") else value


def _store(value: str) -> str:
    like_url = re.search(r"://|^(redis|valkey)s?:|:\d+(/\d*)?$|^[^:]*+:.*@", value, re.IGNORECASE)
    if like_url and not value.startswith(STORE_SCHEMES):
        raise ValueError("it should be a file's path, or a URL such as redis://127.0.0.1:6379")
    return value


Count = Annotated[int, Field(ge=0), BeforeValidator(_no_bool)]
Size = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_no_bool)]
Share = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_no_bool)]
Excerpt = Annotated[Annotated[Share, Field(gt=0, le=1)] | Literal["auto"], WrapValidator(_excerpt)]
Retention = Annotated[Count | Literal["all"], BeforeValidator(_retention)]

LayoutName = Literal["as_sent", "chunks_first", "append_only"]
Switch = Annotated[bool, BeforeValidator(_fold)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split), AfterValidator(_distinct)]
Endpoints = Annotated[str, BeforeValidator(_joined), AfterValidator(_endpoints)]
Location = Annotated[str, BeforeValidator(_path_as_name), AfterValidator(_store)]
Replicas = Annotated[tuple[str, ...], Field(max_length=MAX_REPLICAS), BeforeValidator(_replicas)]


class Settings(
    BaseModel, extra="forbid", frozen=True, hide_input_in_errors=True, use_attribute_docstrings=True
):
    engine: Annotated[str, AfterValidator(_engine), Field(repr=False)] = ""
    """A server's URL, which is asked for its tokenizer and cache size, or a hosted `API:MODEL`."""
    kv_events: Endpoints = ""
    """The ZeroMQ endpoint of the engine's KV events, or one for each replica. `@` first binds it.
    With `auto`, the engine is asked for them."""
    kv_replay: Endpoints = ""
    """The endpoint from which vLLM replays missed events, for each of `kv_events`."""
    store: Annotated[Location, Field(repr=False)] = ""
    """A Valkey or Redis URL for workers to share state, or a file that saves one worker's state."""
    replicas: Replicas = ()
    """The names of the engine's replicas, or their number, up to 1,024. Each plan names one."""
    cache_tokens: Size = 400_000
    """The size of the engine's KV cache, or this process's share of it."""
    block_size: Size = 16
    """The tokens in one cache block."""
    layers: Annotated[Literal["full", "sliding", "mamba"], BeforeValidator(_fold)] = "full"
    """The model's layers: `full` attention alone, or also `sliding` windows or `mamba` states."""
    sliding_window: Size = 128
    """The tokens in such a window, as in the model's config. The default is gpt-oss's."""
    layer_ratio: Size = 1
    """How many sliding-window or Mamba layers the model has for each one of full attention."""
    retention: Retention = 0
    """vLLM's `--prefix-cache-retention-interval` for such layers: tokens, or `all` for its None."""
    offload_tokens: Count = 0
    """The size of a second tier of cache, in CPU memory, to which the engine offloads blocks."""
    head_tokens: Count = 64
    """The shared tokens before the chunks, such as the system prompt."""
    tail_tokens: Count = 48
    """The tokens after the chunks: the question and the answer."""
    policy: Annotated[PolicyName, BeforeValidator(_fold)] = "best"
    """How chunks are ordered: `best`, `greedy`, `oracle`, `sorted` or `retrieval`."""
    pin: Count = 0
    """How many top-ranked chunks stay last, with the best one next to the question."""
    bridge: Share = 0.0
    """Tokens of cached chunks that `best` may add for each retrieved token."""
    keep: Size | None = None
    """How many top-ranked items are wanted. The rest are spares, sent only on a cached path."""
    excerpt: Excerpt = 1.0
    """Cuts uncached chunks: with `auto`, by the risk of losing evidence; or to this share."""
    whole: Count | None = None
    """How many top-ranked chunks are never cut. Unless you set it: 2 for a share, 0 for `auto`."""
    scorer: Annotated[str | Callable[..., Any] | None, BeforeValidator(_scorer)] = None
    """Scores sentences for excerpts: a function, or a cross-encoder or its name."""
    window_tokens: Size = 8192
    """The model's context window, which neither a bridge nor `append_only` takes a prompt past."""
    max_age: Annotated[float, Field(gt=0), BeforeValidator(_no_bool)] = 3600
    """Seconds after its last retrieval for which a bridge may add a chunk; `inf` for no limit.
    The proxy's `append_only` keeps a chat for as long, or for 15 minutes if that is less."""
    attention_tokens: Size | None = None
    """The length of prompt at which one more token costs twice as much to compute."""
    cached_price: Annotated[Share, Field(le=1)] = 0.1
    """The cost of a cached token, from 0 to 1, where a computed one costs 1."""
    decode_price: Share = 0.0
    """What each token of the answer costs for each token of the prompt."""
    answer_tokens: Count = 32
    """The expected length of an answer."""
    input_price: Share = 1.0
    """What a million computed prompt tokens cost. Only `weaver replay` takes it."""
    write_price: Annotated[Share, Field(ge=1)] | None = None
    """Replaces a hosted API's price for caching a token. A plain token costs 1, and no less."""
    min_cached_tokens: Count | None = None
    """Replaces the length of the shortest prefix that a hosted API caches."""
    cache_seconds: Annotated[Share, Field(gt=0)] | None = None
    """Replaces the time for which a hosted API holds a prefix that is not used."""
    write_seconds: Share | None = None
    """Replaces the time after a request until a hosted API can read what that has cached."""
    tokenizer: Annotated[str | Callable[[str], Any] | None, BeforeValidator(_path_as_name)] = None
    """A Hugging Face name or path, or a function from a text to its tokens or their count."""
    salt_key: Annotated[SecretStr, Field(min_length=16)] | None = None
    """The secret behind `cache_salt`, of 16 characters or more. Without it, one is random."""
    shadow: Switch = False
    """Changes no prompt. The library returns the first `keep` items, in order and uncut."""
    baseline: Switch = False
    """Also follows the prompts as they came, to count what is saved. The proxy has it on."""
    holdout: Annotated[Share, Field(lt=1)] = 0.0
    """The share of the time for which weaver stands aside, to compare. It implies `baseline`."""
    holdout_seconds: Annotated[Share, Field(ge=1)] = 3600
    """The length of a holdout's windows. After a change of arm, half of one is not measured."""
    off_file: Annotated[Path | None, BeforeValidator(lambda value: value or None)] = None
    """A path. While a file exists there, weaver stands aside."""
    trace: Path | None = None
    """A file to which each request is appended, for `weaver replay`."""
    trace_text: Switch = False
    """Puts the text in that file, for `weaver quality` and a forecast of excerpts: the chunks and
    the query in the library, and elsewhere the whole request."""

    @property
    def remembered(self) -> int:
        """Lengths and ids are kept for a good many more chunks than the engine's cache can hold."""
        return max(32_768, self.cache_tokens // 64, self.offload_tokens // 64)

    @property
    def cuts(self) -> bool:
        """Whether chunks may be cut to excerpts."""
        return self.excerpt != 1

    @property
    def never_cut(self) -> int:
        """How many top-ranked chunks go whole, pinned or not."""
        if self.whole is None:
            return 0 if self.excerpt == "auto" else 2
        return self.whole

    @property
    def key(self) -> bytes:
        return self.salt_key.get_secret_value().encode() if self.salt_key else b""

    @property
    def cost(self) -> Cost:
        attention = 1 / self.attention_tokens if self.attention_tokens else 0
        cached = rules.read if (rules := self.rules) else self.cached_price
        return Cost(attention, cached, self.decode_price * self.answer_tokens)

    @property
    def url(self) -> str | None:
        return None if self.terms else self.engine or None

    @property
    def terms(self) -> Terms | None:
        """Those of the table, if the engine is a hosted API."""
        return terms_of(self.engine)

    @property
    def doubt(self) -> str | None:
        """Why a hosted API's terms may be wrong, unless the user has looked up the minimum."""
        terms, rules = self.terms, self.rules
        return doubt(terms, rules) if terms and rules and self.min_cached_tokens is None else None

    @property
    def rules(self) -> Rules | None:
        """How the hosted API caches, if the engine is one."""
        if (terms := self.terms) is None:
            return None
        stepped = "block_size" in self.model_fields_set and not terms.rules.markers
        given: dict[str, Any] = {
            "minimum": self.min_cached_tokens,
            "seconds": self.cache_seconds,
            "read": self.cached_price if "cached_price" in self.model_fields_set else None,
            "write": self.write_price,
            "delay": self.write_seconds,
            "step": self.block_size if stepped else None,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        return dataclasses.replace(terms.rules, **changes)

    def informed(
        self, cache: int | None, block: int | None, window: int | None, **more: Any
    ) -> Self:
        """Take what an engine says of itself for what is not set. Its window is also a limit."""
        told = {"cache_tokens": cache, "block_size": block, "window_tokens": window, **more}
        update = {k: v for k, v in told.items() if v and k not in self.model_fields_set}
        if window and window < self.window_tokens:
            update["window_tokens"] = window
        return self.but(**update)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class ProxySettings(Settings, frozen=True):
    """One file can serve all of weaver: the library and the other commands pass over these."""

    upstream: Names = ()
    """The engine's URL, or one for each replica."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address on which `weaver serve` listens."""
    port: Annotated[Count, Field(le=65_535), BeforeValidator(_own_port)] = 8080
    """Its port. With 0 it takes a free one."""
    log_format: Annotated[Literal["text", "json"], BeforeValidator(_fold)] = "text"
    """Its log's lines are `text`, or each a `json` object."""
    auto: Switch = False
    """Learns where the documents are. Unless you set them, `layout` and `relabel` go on."""
    preset: Names = ()
    """Whose prompts to read: `open-webui`, `ragflow`, `anythingllm` or `none`; by default all."""
    tag: Names = ()
    """The tags around your chunks: `doc`, `docs/doc`, or `doc@id` if `id` holds their rank."""
    split: Annotated[tuple[str, ...], BeforeValidator(_one_or_several)] = ()
    """A regular expression for the start of each chunk, whose group `label` is its rank."""
    tool: Names = ()
    """The tools whose results are retrieved documents. A `*` in a name stands for anything."""
    layout: Annotated[LayoutName, BeforeValidator(_fold)] = "as_sent"
    """With `chunks_first`, documents may move ahead of the question and the history. With
    `append_only`, a chat's documents may also stay in the turns that they came with."""
    public_documents: Switch = False
    """Whoever may call with a key and a tenant may read all of their documents. `bridge` needs it
    in the proxy, and `append_only` then needs no named reader."""
    tenant_header: Names = ()
    """The header that names the tenant, in place of `X-Tenant-ID`."""
    strict_tenants: Annotated[bool, BeforeValidator(lambda value: _fold(value) or False)] = False
    """Gives every request a `cache_salt`, woven or not, and refuses one that cannot have it."""
    route_header: Names = ()
    """The header by which a router upstream pins a request to one of `replicas`."""
    references: Annotated[bool, BeforeValidator(lambda value: _fold(value) or False)] = False
    """Shortens a chunk that already stands in full earlier in the conversation."""
    relabel: Switch = False
    """Reorders numbered documents, under labels of weaver's own. Unless you set it, it goes on with
    `auto`, with a `layout`, and with a rank in `tag` or `split`."""
    verify: Annotated[Share, Field(le=1)] = 0.0
    """The share of rewritten requests whose answer is checked, after the client has its reply."""
    judge: Annotated[str | Callable[..., Any] | None, BeforeValidator(_scorer)] = None
    """Tells whether two answers agree: `MODULE:FUNCTION`, or a model's name. By default it is the
    request's own model."""

    @property
    def names_layout(self) -> bool:
        """Whether the operator has chosen one. `auto` alone takes fewer risks."""
        return "layout" in self.model_fields_set

    @property
    def moves(self) -> bool:
        """Whether documents may go ahead of the question."""
        return self.layout != "as_sent" if self.names_layout else self.auto

    @property
    def appends(self) -> bool:
        return self.layout == "append_only"

    @property
    def relabels(self) -> bool:
        """A small model may cite worse under weaver's labels, so the operator must have asked."""
        names_rank = "@" in "".join(self.tag) or "(?P<label>" in "".join(self.split)
        is_asked = self.auto or self.moves or names_rank
        return self.relabel if "relabel" in self.model_fields_set else is_asked

    @property
    def shortens(self) -> bool:
        """A small model answers worse from a pointer, so `auto` does not imply this."""
        return self.references if "references" in self.model_fields_set else self.appends


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """Return settings as the options of a command. A value of `...` is left for the reader."""
    flags = []
    for setting, values in options.items():
        name = setting.replace("_", "-")
        for value in values if type(values) is tuple else [values]:
            if value is False:
                flags.append(f"--no-{name}")
            else:
                is_bare = value is True or value is ...
                flags.append(f"--{name}" if is_bare else f"--{name} {shlex.quote(str(value))}")
    return flags


def as_arguments(options: Mapping[str, Any]) -> str:
    """Return settings as the arguments of a call."""
    plain = {k: v[0] if isinstance(v, tuple) and len(v) == 1 else v for k, v in options.items()}
    return ", ".join(f"{k}=..." if v is ... else f"{k}={v!r}" for k, v in plain.items())


def load(kind: type[S], config: str | os.PathLike[str] | None, given: Mapping[str, object]) -> S:
    """An argument beats a WEAVER_* variable, which beats the TOML file `config`.

    An argument of None, or an empty variable, is not set.
    """
    for message in misspelt_variables():
        _warn_once(message)
    values: dict[str, object] = {}
    if path := config if config is not None else os.environ.get("WEAVER_CONFIG"):
        others = ProxySettings.model_fields.keys() - kind.model_fields.keys()
        values = {name: value for name, value in _read(Path(path)).items() if name not in others}
    origins = {name: f"{name} in {path}" for name in values}
    for name in kind.model_fields:
        variable = f"WEAVER_{name.upper()}"
        if given.get(name) is not None:
            values[name], origins[name] = given[name], name
        elif os.environ.get(variable):
            values[name], origins[name] = os.environ[variable], variable
    try:
        settings = kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            near = difflib.get_close_matches(name.lower(), ProxySettings.model_fields, 1)
            cause = "no such setting" + (f"; did you mean {near[0]}?" if near else "")
        raise SettingsError(f"{origins[name]}: {cause[0].lower()}{cause[1:]}") from None
    if settings.kv_replay and "kv_events" not in values:  # kv_events="" turns both off
        raise SettingsError(f"{origins['kv_replay']}: it needs kv_events")
    if settings.kv_replay == "auto":
        raise SettingsError(f"{origins['kv_replay']}: set only kv_events to auto")
    feeds, replays = len(endpoints(settings.kv_events)), len(endpoints(settings.kv_replay))
    if feeds and replays and feeds != replays:
        raise SettingsError(f"{origins['kv_replay']}: it needs as many endpoints as kv_events")
    return settings


def misspelt_variables() -> list[str]:
    """Return a message for each WEAVER_* variable that is nearly, but not quite, a setting's."""
    known = [name.upper() for name in ProxySettings.model_fields]
    messages: list[str] = []
    for variable in sorted(filter(os.environ.get, os.environ)):
        name = variable.upper().removeprefix("WEAVER_")
        is_ours = variable.upper().startswith("WEAVER_") and not _OTHER_VARIABLES.fullmatch(name)
        if is_ours and variable.removeprefix("WEAVER_") not in known:
            starts = sorted((each for each in known if name.startswith(f"{each}_")), key=len)
            near = difflib.get_close_matches(name, known, 1, 0.75) or starts[-1:]
            messages += (f"{variable}: no such setting; did you mean WEAVER_{n}?" for n in near)
    return messages


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _read(path: Path) -> dict[str, object]:
    try:
        values = tomllib.loads(read_text(path, MAX_FILE_BYTES))
    except WeaverError as error:
        raise SettingsError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid TOML: {first_line(error)}") from None
    version = values.pop("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise SettingsError(
            f"{path} has format version {version!r}; this release reads version {FORMAT_VERSION}"
        )
    return values
