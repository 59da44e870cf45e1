"""`verify` in LiteLLM's real proxy."""

import anthropic
import httpx
import openai
import pytest

from tests import standin
from tests.adapters import scripted
from tests.adapters.test_litellm import configuration, started
from tests.support import until

pytestmark = pytest.mark.slow


def test_each_route_is_checked_under_its_own_salt(tmp_path):
    variables = {"WEAVER_TAG": "doc@id", "WEAVER_VERIFY": "1"}
    routes = ("chat", "assistant"), ("messages", "claude"), ("responses", "gpt")
    with (
        standin.serving(standin.vllm() | {"*": scripted.model}) as server,
        started(tmp_path, server, configuration(server.url), variables) as url,
    ):

        def total(name):
            return httpx.get(f"{url}/weaver-stats").json()[name]

        for done, (api, model) in enumerate(routes, 1):
            server.seen.clear()
            kind = anthropic.Anthropic if api == "messages" else openai.OpenAI
            base = url if api == "messages" else f"{url}/v1"
            client = kind(base_url=base, api_key=f"sk-{api}", max_retries=0)
            for times, names in enumerate(("ABC", "CBA")):
                scripted.ask(client, api, names, bool(times), model)
                until(lambda n=2 * done - 1 + times: total("checks") + total("errors") >= n)
            assert (total("checks"), total("errors"), total("requests")) == (2 * done, 0, 2 * done)
            sent = [body for headers, body in server.seen if "httpx" not in headers["User-Agent"]]
            asked = [*filter(None, map(scripted.order, sent))]  # the judge's calls have none
            assert asked == ["ABC"] * 4 + ["CBA", "ABC"]
            assert len({body.get("cache_salt") for body in sent}) == 1
            assert not any(body.get("store") for body in sent)
        assert total("check_prompt_tokens") > 0
