"""State that workers share, or that outlives one."""

import math

from weaver.settings import STORE_SCHEMES, Settings
from weaver.store.base import Store
from weaver.store.file import FileStore
from weaver.store.valkey import ValkeyStore
from weaver.support.faults import Faults


def open_store(settings: Settings, faults: Faults) -> Store:
    """It keeps enough entries to fill the trees again, and the counts that `best` learns from."""
    if not settings.store:
        return Store()
    tokens = settings.cache_tokens * max(len(settings.replicas), 1)
    length = min(max(10_000, tokens // 200), 500_000)
    max_age = settings.rules.seconds if settings.rules else math.inf
    kind = ValkeyStore if settings.store.startswith(STORE_SCHEMES) else FileStore
    return kind(settings, length, max_age, faults)
