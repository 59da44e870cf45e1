"""The policies, by the names that the `policy` setting takes."""

from typing import Literal

from weaver.core.policies.base import Policy
from weaver.core.policies.best import Best
from weaver.core.policies.simple import Greedy, Oracle, Sorted

PolicyName = Literal["retrieval", "sorted", "greedy", "best", "oracle"]
POLICIES: dict[PolicyName, type[Policy]] = {
    "retrieval": Policy,
    "sorted": Sorted,
    "greedy": Greedy,
    "best": Best,
    "oracle": Oracle,
}
