"""The running totals that `Weaver.stats` returns."""

from dataclasses import astuple, dataclass, field

from pydantic import with_config


@dataclass(slots=True)
class Arm:
    """What the engine reported for one side of a holdout, less the warm-ups."""

    requests: int = 0
    """Requests for which it reported its cached tokens."""
    prompt_tokens: int = 0
    """The length of their prompts. It is predicted where the engine's count was not given."""
    cached_tokens: int = 0
    """The part of those that it had cached."""
    baseline_tokens: int = 0
    """Predicted: what it would have computed for them without weaver."""
    timed: int = 0
    """Requests whose first token was timed."""
    first_token_seconds: float = 0.0
    """The sum of those times."""

    def __add__(self, other: "Arm") -> "Arm":
        return Arm(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@with_config({"use_attribute_docstrings": True})  # which describe the metrics
@dataclass(slots=True, kw_only=True)
class Stats:
    """A snapshot of a Weaver's totals. Cancelled requests are counted in `cancelled` alone."""

    requests: int = 0
    """Requests recorded."""
    reordered: int = 0
    """Those whose order differs from the retriever's."""
    bridged: int = 0
    """Those to which chunks were added, by a bridge or as spares."""
    added_tokens: int = 0
    """The length of those chunks, which the predicted totals include."""
    cut: int = 0
    """Those in which chunks were cut to excerpts."""
    cut_tokens: int = 0
    """Estimated: the tokens that the cuts took out, which the predicted totals leave out."""
    aside: int = 0
    """Those that went as they came, for a holdout, the off file, `X-Weaver: off` or a pause."""
    fallbacks: int = 0
    """Rewritten requests that the upstream refused, so that the client's own was sent."""
    miscited: int = 0
    """Answers that miscopied a label of weaver's, or cited by small numbers alone."""
    checks: int = 0
    """With `verify`: requests whose answer was judged."""
    checks_worse: int = 0
    """Those whose answer did worse than its control."""
    checks_better: int = 0
    """Those whose answer did better. The excess of the worse ones is the harm."""
    checks_unjudged: int = 0
    """Checks without a result, since the upstream or the judge failed or could not tell."""
    checks_skipped: int = 0
    """Requests that were drawn and not checked: they act when sent, or too many were waiting."""
    planted: int = 0
    """Answers in which a fact was turned on purpose, to test the judge."""
    planted_seen: int = 0
    """Those in which the judge saw it."""
    check_calls: int = 0
    """Calls that the checks made to the upstream. No other total includes them."""
    check_prompt_tokens: int = 0
    """Measured by the engine: the tokens in those calls' prompts."""
    check_answer_tokens: int = 0
    """Measured by the engine: the tokens in their replies."""
    stopped: tuple[str, ...] = ()
    """The steps that were stopped because answers suffered."""
    cancelled: int = 0
    """Requests whose record was taken back."""
    errors: int = 0
    """Failures that weaver recovered from. Each cause is logged."""
    predicted_prompt_tokens: int = 0
    """Head, chunks and tail of the recorded requests."""
    predicted_cached_tokens: int = 0
    """The part of those tokens that was predicted to be cached."""
    baseline_tokens: int = 0
    """Predicted, with `baseline`: the tokens that the engine would have computed without weaver."""
    predicted_saved_tokens: int = 0
    """Predicted: how many fewer it computes if the chunks come first. A loss is negative."""
    saved_tokens: int = 0
    """The same, counting only where weaver has seen the prompt or the engine's report shows it."""
    observed: int = 0
    """Requests for which the engine reported a figure."""
    unknown: int = 0
    """Requests observed without one."""
    reported_cached_tokens: int = 0
    """Measured by the engine, over the `observed` requests."""
    predicted_for_observed: int = 0
    """What was predicted for those same requests."""
    accurate: int = 0
    """Those of them for which the prediction was within one block, or 16 tokens, of the report."""
    missed: int = 0
    """Those for which the report fell so far short that the cache model was corrected."""
    events: int = 0
    """KV events that were followed."""
    skipped_events: int = 0
    """KV events that could not be read or placed."""
    resident_tokens: int = 0
    """Predicted: the tokens in the engine's cache now."""
    woven: Arm = field(default_factory=Arm)
    """With `holdout`: the engine's figures while weaver was at work."""
    held_out: Arm = field(default_factory=Arm)
    """The same, while it stood aside."""

    @property
    def measured_saving(self) -> float | None:
        """The share of the computed tokens that weaver saves, once both arms have figures.

        Each arm's are divided by its baseline. That is reckoned alike in both, so it evens out
        their traffic, and an error that both share cancels.
        """
        arms = self.woven, self.held_out
        if not all(arm.baseline_tokens for arm in arms):
            return None
        new, old = ((arm.prompt_tokens - arm.cached_tokens) / arm.baseline_tokens for arm in arms)
        return 1 - new / old if old else None
