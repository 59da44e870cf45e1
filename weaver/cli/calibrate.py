"""`weaver calibrate`."""

from contextlib import closing

from weaver.cli import options
from weaver.cli.output import as_toml, quiet_models, say, warn
from weaver.engines.probe import probe
from weaver.settings import FORMAT_VERSION


def calibrate(
    engine: options.EngineName = "embedded",
    model: options.Model = None,
    vllm_options: options.VllmOptions = None,
) -> None:
    """Time a few requests on an idle engine, and print the cost model's settings as TOML."""
    quiet_models()
    with closing(options.open_engine(engine, model, vllm_options)) as opened:
        warn(f"Timing {opened.model}")
        prices = probe(opened)
    shape = {"cache_tokens": opened.cache_tokens, "block_size": opened.block_size}
    shape["window_tokens"] = opened.window
    say(as_toml({"version": FORMAT_VERSION, **shape, **prices.settings}))
