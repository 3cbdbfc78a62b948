"""The SELECT statement for a `Query`, as far as SQLite and PostgreSQL have it in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Any, ClassVar

from agentgraph.stores.base import CALLER, Filter, Heads, Query

_IS_RISKY = "coalesce(in_doubt, in_flight, failed_calls) IS NOT NULL"
_IS_LAST_TURN = "turn = (SELECT max(turn) FROM {runs} AS r WHERE r.thread = runs.thread)"
_IS_LEAF = """
NOT EXISTS (SELECT 1 FROM {runs} AS r WHERE r.thread = runs.thread AND r.turn > runs.turn)
AND NOT EXISTS (SELECT 1 FROM {runs} AS r WHERE r.parent = runs.id)
"""


class Listing(ABC):
    """Makes the conditions of a query, and collects the `values` that they refer to.

    A subclass adds what depends on its database's indexes and planner.
    """

    RUNS: ClassVar[str]  # the table
    BY_LANE: ClassVar[str] = ""  # tells the planner to use the index of lanes
    PLACEHOLDER: ClassVar[str]  # for a value, given its name
    AMONG: ClassVar[str]  # compares with a few rows, given their SELECT
    HAS_NO_OWNER: ClassVar[str]  # or none that is alive

    def __init__(self, query: Query) -> None:
        self.query = query
        self.values: dict[str, Any] = {}
        self.is_for_a_callers_threads = bool(
            query.is_last_turn and query.graph and CALLER in query.tags
        )

    @abstractmethod
    def is_one_of(self, column: str, values: Collection[str]) -> str:
        """The condition for a filter with `in`."""

    @abstractmethod
    def has_tags(self) -> str:
        """The condition for the query's tags."""

    @abstractmethod
    def has_words(self) -> str:
        """The condition for the query's search."""

    def value(self, value: object) -> str:
        """Add a value to the statement, and give its placeholder."""
        self.values[name := f"v{len(self.values)}"] = value
        return self.PLACEHOLDER.format(name)

    def comparison(self, filter: Filter) -> str:
        """The condition for a filter."""
        column, operator, value = filter
        if operator == "in":
            return self.is_one_of(column, value)
        return f"{column} {operator} {self.value(value)}"

    def is_free(self) -> str:
        """The condition for a running run with no live owner."""
        return f"status = 'running' AND {self.HAS_NO_OWNER}"

    def where(self) -> str:
        """All of the conditions."""
        heads = self.query.heads
        return self._is_head(heads) if heads else every(self._conditions())

    def order(self) -> str:
        """The query's order, which is one that an index gives."""
        if self.query.due_by is not None:
            return "wakes_at"
        if self.query.is_free:
            return "number"
        return "number DESC" if self.query.thread is None else "turn DESC"

    def _conditions(self) -> Iterator[str]:
        query = self.query
        yield from map(self.comparison, query.filters)
        if query.tags:
            yield self.has_tags()
        if self.is_for_a_callers_threads:  # these have an index of their own
            yield f"caller = {self.value(query.tags[CALLER])} AND thread IS NOT NULL"
        if query.is_last_turn:
            yield _IS_LAST_TURN.format(runs=self.RUNS)
        if query.is_free:
            yield self.is_free()
        if query.is_next:
            # With "=" for the lane, other indexes would give the order too.
            first = self._first_running("graph = runs.graph AND lane >= runs.lane")
            yield f"(thread IS NULL OR number = {first})"
        if query.is_risky:
            yield _IS_RISKY
        if query.is_leaf:
            yield _IS_LEAF.format(runs=self.RUNS)
        if query.search:
            yield self.has_words()

    def _is_head(self, heads: Heads) -> str:
        """Go from each lane's first free run to the next one's, with one look into the index."""
        free = f"graph = {self.value(self.query.graph)} AND {self.HAS_NO_OWNER}"
        last_lane = "coalesce(last.caller, '') || '\2'" if heads.per_caller else "last.lane"
        first = self._first_running(f"{free} AND lane > {self.value(heads.after)}")
        following = self._first_running(f"{free} AND lane > {last_lane}")
        numbers = f"""
            WITH RECURSIVE heads (head) AS (
                SELECT {first}
                UNION ALL SELECT (SELECT {following} FROM {self.RUNS} AS last WHERE last.number = head)
                FROM heads WHERE head IS NOT NULL
            ) SELECT head FROM heads LIMIT {self.value(self.query.limit)}
        """
        return f"number {self.AMONG.format(numbers)}"

    def _first_running(self, where: str) -> str:
        return f"""(
            SELECT number FROM {self.RUNS} AS r {self.BY_LANE}
            WHERE status = 'running' AND {where} ORDER BY lane, number LIMIT 1
        )"""


def every(conditions: Iterable[str]) -> str:
    """One condition that holds if all of these do."""
    return " AND ".join(conditions) or "TRUE"
