"""A trace's times, however they are spelled. A doubtful one is told of, and never guessed."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any

from dateutil import parser

from weaver.errors import WeaverError
from weaver.replay.readers.source import Notes

_ORDERS = ("dmy", "mdy", "ymd")
_UNITS = ("seconds", "days")
_DAY = 86_400
_DAY_ZERO = datetime(1899, 12, 30, tzinfo=UTC).timestamp()
_DAY_NUMBERS = 36_526, 73_051
"""A spreadsheet's numbers for the days from 2000 to 2100."""
_LONGEST = 100
_NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([./ -]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")
_YEAR_FIRST = re.compile(r"\d{4}[-/.]\d")
_DIGITS_ONLY = re.compile(r"20\d{10}(\d\d)?")
_BEFORE_OFFSET = re.compile(r"(?:GMT|UTC)(?=[+-])")  # dateutil would turn the sign, as POSIX does
_FILLER = datetime(2000, 12, 28)
"""Gives what a time lacks. Only the gaps between times count, so the year may be missing."""


class Times:
    """If the result depends on the times (`needed`), a doubt stops the run. Else it is a note."""

    def __init__(self, spelling: str | None, needed: bool, notes: Notes) -> None:
        if spelling not in (None, *_ORDERS, *_UNITS) and "%" not in str(spelling):
            raise WeaverError(
                f"--time-format should be {', '.join(_ORDERS + _UNITS)},"
                " or a pattern such as '%d/%m/%Y %H:%M'"
            )
        self._spelling = spelling
        self._needed = needed
        self._notes = notes
        self._orders = [spelling] if spelling in _ORDERS else list(_ORDERS)
        self._last: tuple[Any, float | None] = None, None
        self._first = self._missing = ""
        self._low = math.inf
        self._high = -math.inf
        self._fine = False
        self._coarse = True

    def read(self, value: Any, column: str, place: str) -> float | None:
        if value in (None, "", "NaT"):
            self._missing = self._missing or place
            return None
        if value == self._last[0]:  # as in the hits of one request
            return self._last[1]
        where = f"{place}: the time {value!r:.60} in {column!r:.60}"
        try:
            time = self._seconds(value)
        except ValueError as cause:
            self._doubt("time", f"{where} {cause}", "It was left out")
            return None
        self._first = self._first or where
        self._last = (value, time)
        self._low = min(self._low, time)
        self._high = max(self._high, time)
        self._fine = self._fine or round(time, 3) != time
        self._coarse = self._coarse and time > 1e8 and not (time % 3600 and time % 10_000)
        return time

    @property
    def seen(self) -> bool:
        return bool(self._first)

    def finish(self) -> None:
        """Tell what shows only in all of the times together."""
        if not self.seen:
            return
        if self._spelling is None and _DAY_NUMBERS[0] <= self._low <= self._high < _DAY_NUMBERS[1]:
            told = (
                f"{self._first} could be seconds or a spreadsheet's day number;"
                " give --time-format seconds or --time-format days"
            )
            if self._fine:  # a clock's seconds seldom have so many decimals
                self._doubt("days", told, "Seconds were assumed")
            else:
                self._notes.add("days", f"{told}. Seconds were assumed")
        if self._needed and self._missing:
            told = "a request with no time was taken to arrive with the one before it"
            self._notes.add("untimed", f"{self._missing}: {told}")
        if self._needed and self._coarse:
            told = "and all others are rounded to an hour or more, so too little expires"
            self._notes.add("coarse", f"{self._first} {told}; --time-field names another field")

    def _doubt(self, kind: str, told: str, outcome: str) -> None:
        if self._needed:
            raise WeaverError(told)
        self._notes.add(kind, f"{told}. {outcome}")

    def _seconds(self, value: Any) -> float:
        text = str(value).strip() if type(value) in (str, int, float) else ""
        if not 0 < len(text) <= _LONGEST:
            raise ValueError("is not a date or a number; --time-field says where the time is")
        if self._spelling and "%" in self._spelling:
            try:
                return _timestamp(datetime.strptime(text, self._spelling))
            except (ValueError, re.error):
                raise ValueError(f"does not fit --time-format {self._spelling!r}") from None
        if self._spelling not in _UNITS and _DIGITS_ONLY.fullmatch(text):
            text = f"{text[:8]}T{text[8:]}"
        with suppress(ValueError):
            if math.isfinite(number := float(text.replace(",", "."))):
                while abs(number) > 1e11:  # smaller units since 1970
                    number /= 1000
                return _DAY_ZERO + round(number * _DAY, 3) if self._spelling == "days" else number
        with suppress(ValueError):
            return _timestamp(datetime.fromisoformat(text.removesuffix(" UTC")))
        text = _BEFORE_OFFSET.sub("", _NUMERIC_DATE.sub(self._as_iso, text, 1))
        try:
            moment = self._parse(text, _FILLER)
            filled = moment.day == _FILLER.day or moment.month == _FILLER.month
            swaps = moment.day <= 12 and not _YEAR_FIRST.search(text)
            if filled and moment != self._parse(text, _FILLER - timedelta(40)):
                cause = "has no whole date"
            elif swaps and moment != self._parse(text, _FILLER, day_first=True):
                cause = "could have its day or its month first"
            else:
                return _timestamp(moment)
        except (ValueError, ArithmeticError):
            cause = "is not in a form that is known"
        raise ValueError(f"{cause}; give --time-format a pattern such as '%d/%m/%Y %H:%M'")

    def _parse(self, text: str, filler: datetime, day_first: bool = False) -> datetime:
        def zone(name: str | None, offset: int | None) -> int:
            if name and offset is None:
                told = f"Times in the zone {name} were read as UTC, so a change of clocks is missed"
                self._notes.once("zone", told)
            return offset or 0

        year_first = self._spelling == "ymd"
        return parser.parse(
            text, default=filler, dayfirst=day_first, yearfirst=year_first, tzinfos=zone
        )

    def _as_iso(self, written: re.Match[str]) -> str:
        """A date that fits only one order, such as 31/01/2026, settles it for those that follow."""
        days = {}
        for order in self._orders:
            part = dict(zip(order, map(int, written.group(1, 3, 4)), strict=True))
            with suppress(ValueError):
                days[order] = date(part["y"] + 2000 * (part["y"] < 100), part["m"], part["d"])
        if not days:
            tried = " or ".join(self._orders)
            raise ValueError(f"is no date in the order {tried}; --time-format gives the order")
        self._orders = list(days)
        if len(set(days.values())) > 1:
            ways = (f"--time-format {order} for {day:%d %B %Y}" for order, day in days.items())
            raise ValueError(f"could be read in several ways; give {', or '.join(ways)}")
        return days.popitem()[1].isoformat()


def _timestamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
