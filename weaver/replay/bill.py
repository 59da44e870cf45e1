"""What a hosted API would charge for a trace's prompts."""

from collections.abc import Iterator
from dataclasses import replace

from weaver.core.request import BreakpointLimits, Request
from weaver.replay.report import Bill, Terms
from weaver.replay.tally import Tally
from weaver.settings import Settings


def marked_throughout(request: Request) -> Request:
    """The usual way with a hosted API: cache markers after the head and after the last chunk."""
    places = 0, len(request.history) + len(request.keys)
    return replace(request, limits=BreakpointLimits(free=0, given=places))


def bill(settings: Settings, before: Tally, after: Tally, usual: Tally) -> Bill | None:
    if (rules := settings.rules) is None:
        return None

    def money(tokens: float) -> float:
        return round(tokens * settings.input_price / 1e6, 6)

    figures = rules.read, rules.write, rules.minimum, rules.seconds, rules.delay, rules.step
    return Bill(
        settings.engine,
        Terms(settings.input_price, *figures),
        no_caching=money(before.prompt),
        mark_all=money(usual.cost) if rules.markers else None,
        retrieval=money(before.cost),
        weaver=money(after.cost),
    )


def warnings(bill: Bill) -> Iterator[str]:
    for amount, what in (
        (bill.weaver, "even where weaver places them. Leave `engine` unset and send no markers"),
        (bill.mark_all or 0, "if you marked the head and last chunk of every prompt"),
    ):
        if amount > bill.no_caching:
            more = amount / bill.no_caching - 1
            yield (
                f"Cache writes would cost more than they save, by {more:.1%} of the bill, {what}."
            )
