"""What a hosted API would charge for a trace's prompts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from weaver.core.request import Request
from weaver.replay.cache import Lane
from weaver.replay.report import Bill, Terms
from weaver.settings import Settings


class MarkAll:
    """The usual way: the retriever's order, with markers after the head and the last chunk."""

    def __init__(self, settings: Settings) -> None:
        self._policy = settings.model_copy(update={"policy": "retrieval", "pin": 0}).new_policy()
        self.cost = 0.0

    def run(self, requests: Iterable[Request]) -> None:
        policy, marks = self._policy, self._policy.marks
        if marks is None or not marks.rules.markers:
            return
        for request in requests:
            marks.advance(request.time)
            order = range(len(request.keys))
            sent = replace(request, marks=[0, len(request.lead) + len(order)])
            self.cost += marks.price(sent, order, marks.cached(sent, order))
            policy.record(sent, order)


def bill(settings: Settings, before: Lane, after: Lane, usual: MarkAll) -> Bill | None:
    if (rules := settings.rules) is None:
        return None

    def money(tokens: float) -> float:
        return round(tokens * settings.input_price / 1e6, 6)

    return Bill(
        settings.engine,
        Terms(settings.input_price, rules.read, rules.write, rules.minimum, rules.seconds),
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
