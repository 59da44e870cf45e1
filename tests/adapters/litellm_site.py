"""What the tests add to LiteLLM's proxy: teams with no database, a guardrail, and three routes."""

import dataclasses
import json

import litellm
from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy._types import UserAPIKeyAuth
from litellm.proxy.proxy_server import app

import weaver
from weaver.adapters.litellm import hook


class Mask(CustomLogger):
    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        if "messages" in data:
            data["messages"] = json.loads(json.dumps(data["messages"]).replace("hunter2", "***"))
        return data


mask = Mask()


async def authenticate(request, api_key):
    """A key such as sk-ann@red is in the team red."""
    return UserAPIKeyAuth(api_key=api_key, team_id=api_key.partition("@")[2] or None)


async def stats():
    return dataclasses.asdict(hook.stats())


async def name_cache(kind: str):
    """A real semantic cache needs Redis or Qdrant, and a model for embeddings."""
    litellm.cache.type = type(litellm.cache.type)(kind)


async def source():
    return weaver.__file__


ROUTES = {"/weaver-stats": stats, "/weaver-cache": name_cache, "/weaver-source": source}
for path, function in ROUTES.items():
    app.add_api_route(path, function)
    app.router.routes.insert(0, app.router.routes.pop())  # ahead of LiteLLM's catch-all routes
