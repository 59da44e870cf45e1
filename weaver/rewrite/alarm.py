"""A test for harm that may be looked at after every check."""

from weaver.rewrite.checks import MARGIN

LEVEL = 0.05
HORIZON = 10_000
"""With no harm past the margin, the chance of an alarm within so many checks is under `LEVEL`."""
_STAKES = 0.05, 0.15, 0.35, 0.7
"""The small ones find a slight harm, and the large ones find a grave one soon."""


class Alarm:
    """It bets that each loss exceeds the margin, and rings once its capital has grown 20 times.

    With no harm the bets are at best fair, so Ville's inequality bounds that chance. Half of the
    capital is there at the start. The rest comes bit by bit, as in Shiryaev and Roberts's test, so
    that a harm which begins late is found too.
    """

    def __init__(self) -> None:
        self._capital = [0.5] * len(_STAKES)

    @property
    def rings(self) -> bool:
        return sum(self._capital) / len(_STAKES) >= 1 / LEVEL

    def add(self, loss: int) -> None:
        """Take 1 for an answer that did worse than its control, -1 for a better one, or 0."""
        self._capital = [
            (capital + 0.5 / HORIZON) * (1 + stake * (loss - MARGIN))
            for capital, stake in zip(self._capital, _STAKES, strict=True)
        ]
