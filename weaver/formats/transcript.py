"""A request's prompt as one immutable value, which every step takes and returns."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple, Self

from weaver.core.cuts import Cuts

Json = dict[str, Any]
Path = tuple[str | int, ...]
"""Leads from a request's body to one of its values."""

INSTRUCTING = "system", "developer"


class Hashed(str):
    """A text that is known only by its hash and its length, as in a trace."""

    characters: int
    tokens: int

    def __new__(cls, digest: str, characters: int, tokens: int) -> Self:
        text = super().__new__(cls, digest)
        text.characters = characters
        text.tokens = tokens
        return text


class Blob(Hashed):
    """An image or the like, whose length is only a guess."""


class Opaque(NamedTuple):
    """What puts tokens in the prompt and is never changed: a call, a thought or an image."""

    text: str


class Mark(Enum):
    """Where something stands among a turn's or a document's strings."""

    BREAK = "between two of a message's text parts"
    TEXT = "the document's text"
    LABEL = "the document's label"


Part = str | Opaque | Mark
Markup = tuple[str | Mark, ...]


class Coding(Enum):
    """How a document's text is written in its markup."""

    PLAIN = "as it is"
    JSON = "as a JSON string"
    PYTHON = "as a string in Python"
    BLOCKS = "as a JSON list of Anthropic's text blocks"


class Document(NamedTuple):
    """One retrieved text, with all that goes where it goes."""

    text: str
    written: str
    """The text as it stands in the markup, with any quotes and escapes."""
    markup: Markup
    bare: Markup
    """The markup less what changes between requests, such as a score."""
    label: str = ""
    """The client's, if answers cite the document by its rank."""
    title: str = ""
    follows: bool = False
    """Whether it goes on from the document before it, so that the two stay together."""
    score: str = ""
    """With its name, if it may leave the markup."""
    unseen: bool = False
    """Whether its place was learned, and no other conversation is known to have had it."""
    own_label: str = ""
    """Weaver's, which is written in place of the client's."""
    short: str | None = None
    """A pointer or an excerpt, which is written in place of the text."""
    added: bool = False
    """Whether the client has not sent it this time: it is kept, or bridged."""

    @property
    def heading(self) -> str:
        """What stands around its text and tells it from a copy elsewhere, such as a title."""
        return "".join(words_of(self.bare)).strip()

    @property
    def identity(self) -> tuple[str, str]:
        """Only a copy with the same heading may stand for it, since a model cites what it reads."""
        return self.text, self.heading


class Layout(IntEnum):
    """Where a run is sent. Shared state holds these numbers."""

    AS_SENT = 0
    FIRST = 1
    FIRST_WITH_TEMPLATE = 2


class Choice(NamedTuple):
    """How a run is sent. It holds no text, and what is None is still to be chosen."""

    order: tuple[int, ...] | None = None
    cuts: Cuts | None = None
    layout: Layout | None = None
    relabelled: bool | None = None
    """Whether its documents lose what changes between requests: the client's ranks, and scores."""
    shortened: bool | None = None


class Run(NamedTuple):
    """The results of one retrieval. They stay in the client's order, so an index is a rank."""

    documents: tuple[Document, ...]
    gaps: tuple[Markup, ...]
    """What stands between them. It stays in its place when they change theirs."""
    opening: str = ""
    closing: str = ""
    coding: Coding = Coding.PLAIN
    pinned: bool = False
    """Whether their order has a meaning."""
    after_template: bool = False
    """Whether the text before it, in its turn, is the application's and not the user's."""
    before_template: bool = False
    shared: bool = False
    """Whether other requests are likely to have all that precedes it."""
    name: bytes = b""
    """Under this, its choice is remembered."""
    choice: Choice = Choice()
    query: str = ""
    """What it may be cut for."""
    ranks: tuple[int, ...] | None = None
    """If it joins the results of several searches: each document's rank in its own."""
    key: str = ""
    """The line that gives the client's numbers for weaver's labels."""
    scores_apart: bool = False
    """Whether their scores stand in a line after them."""
    escaped: bool = False
    """Whether it stands inside a JSON string."""
    copies: int = 1
    """How many times it goes through the same documents. With several, their order stays."""
    echoes: tuple[tuple[int, int], ...] = ()
    """Where `closing` has their labels again."""
    guessed: bool = False
    """Whether only white space joins them, so that each may be a paragraph of a document."""
    continues: bool = False
    """Whether weaver has put earlier turns' documents back before it."""

    @property
    def labelled(self) -> bool:
        return bool(self.documents and self.documents[0].label)

    @property
    def spans_parts(self) -> bool:
        return any(Mark.BREAK in gap for gap in self.gaps)

    def groups(self) -> list[list[int]]:
        """Return the ranks, with those together that must stay together."""
        groups: list[list[int]] = []
        for rank, document in enumerate(self.documents):
            if not (document.follows and groups):
                groups.append([])
            groups[-1].append(rank)
        return groups

    def choose(self, **choices: Any) -> "Run":
        return self._replace(choice=self.choice._replace(**choices))

    def in_order(self) -> "Run":
        return self.choose(order=tuple(range(len(self.documents))))

    def as_it_came(self) -> "Run":
        return self._replace(choice=Choice(None, {}, Layout.AS_SENT, False, False)).in_order()


class Call(NamedTuple):
    """The call that a tool's result answers."""

    tool: str
    id: str = ""
    arguments: Any = None
    item: Json | None = None  # as the request has it


class Turn(NamedTuple):
    """A message, or one tool's result. It has at most one run, with its other parts around that."""

    role: str
    """It is "tool" for a tool's result, and "assistant" for a call."""
    before: tuple[Part, ...]
    run: Run | None = None
    after: tuple[Part, ...] = ()
    paths: tuple[Path, ...] = ()
    """Where the body has each of its text parts. A turn that weaver adds has none."""
    call: Call | None = None
    """For a result, if its call is certain and did not fail."""
    signed: bool = False
    """Whether a part is signed or encrypted, and so must never be changed."""
    for_code: bool = False
    """Whether it is a result that goes to the model's running code, and not to the model."""
    first_result: int | None = None
    """If its text is a JSON array of `search_result` blocks: the first's index in the request."""
    listed: bool = False
    """Whether its text is the JSON of documents that the API takes as such."""
    first_document: int | None = None
    """If those are `document` blocks, one at each path: the first's index in the request."""
    retrieves: bool = False
    """Whether it is the result of a tool that is known to retrieve."""
    unclear: bool = False
    """Whether it has documents that cannot be told apart."""
    added: bool = False
    """Whether it is weaver's own."""
    name: bytes = b""
    """Stands for it and for all before it, as the client sent them."""
    loose: bool = False
    """Whether its signature is known to hold whatever precedes it."""

    @property
    def binds(self) -> bool:
        return self.signed and not self.loose

    @property
    def instructs(self) -> bool:
        return self.role in INSTRUCTING


class Transcript(NamedTuple):
    """All that a request puts in the prompt."""

    start: int
    """Stands for the wire format, the model, its tools and its options."""
    tools: str
    turns: tuple[Turn, ...]
    context: bytes = b""
    """Stands for the caller, the model and its tools, which hold for a whole conversation."""
    dropped: Path = ()
    """Leads to a message of the body that is left out, since another turn now has its text."""
    chat: bytes = b""
    """In a trace, this is the same for all of a chat's requests."""

    def runs(self) -> Iterator[tuple[int, Run]]:
        """Yield each run that has documents, with the index of its turn."""
        for index, turn in enumerate(self.turns):
            if turn.run and turn.run.documents:
                yield index, turn.run

    def with_turns(self, changed: Mapping[int, Turn]) -> "Transcript":
        turns = tuple(changed.get(index, turn) for index, turn in enumerate(self.turns))
        return self._replace(turns=turns)

    def with_runs(self, changed: Mapping[int, Run]) -> "Transcript":
        new = ((index, run) for index, run in changed.items() if run is not self.turns[index].run)
        turns = {index: self.turns[index]._replace(run=run) for index, run in new}
        return self.with_turns(turns) if turns else self


def words_of(parts: tuple[Part, ...]) -> list[str]:
    return [part for part in parts if isinstance(part, str)]


def last_answer(turns: Sequence[Turn]) -> int:
    """Return its index, or -1. An assistant's turn at the very end is still to be continued."""
    return max((n for n, turn in enumerate(turns[:-1]) if turn.role == "assistant"), default=-1)
