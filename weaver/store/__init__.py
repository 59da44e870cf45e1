"""State that workers share, or that outlives one."""

import math

from weaver.hooks import Store
from weaver.settings import STORE_SCHEMES, Settings
from weaver.store.file import Snapshot
from weaver.store.valkey import Stream
from weaver.support.faults import Faults


def open_store(settings: Settings, faults: Faults, signature: int) -> Store:
    """It keeps enough entries to fill the trees again, and the counts behind the tail.

    Workers have the same `signature` if their keys agree.
    """
    tokens = settings.cache_tokens * max(len(settings.replicas), 1)
    length = min(max(10_000, tokens // 200), 500_000)
    max_age = settings.rules.seconds if settings.rules else math.inf
    if settings.store.startswith(STORE_SCHEMES):
        return Stream(settings.store, length, max_age, faults, b"%04x" % (signature % 65_536))
    return Snapshot(settings.store, length, max_age, faults)
