"""Journals in PostgreSQL, which any number of machines may share.

Every statement is safe to repeat, and every commit is synchronous, so a restart of the server
loses nothing that a caller was told is stored.
"""

import re
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import psycopg
from psycopg.types.json import Jsonb

from agentgraph.errors import StoreError
from agentgraph.journal.events import Status
from agentgraph.stores import base
from agentgraph.stores import postgres_statements as sql
from agentgraph.stores.base import NO_LABELS, Labels, Position, Query, RunInfo
from agentgraph.stores.postgres_owner import IS_FREE, Owner
from agentgraph.stores.postgres_schema import prepare
from agentgraph.stores.postgres_server import Connection, Server, fetch


class Standing(NamedTuple):
    """A run's status, the highest epoch that it was leased with, and when it is due."""

    status: Status
    epoch: int
    wakes_at: float | None


class PostgresBackend:
    """See `Backend`. Besides, a scheduler can `lease` its runs. `id` tells it from other stores."""

    durable = True

    def __init__(self, url: str) -> None:
        self._server = server = Server(url)
        self.name = server.name
        try:
            with server.connect() as connection:
                self.id = prepare(connection, self.name)
        except psycopg.Error as error:
            raise server.explain(error) from None
        server.open()
        self._owner = Owner(server)
        self._claims: dict[tuple[str, int], UUID] = {}
        self._close = weakref.finalize(self, _close, server, self._owner)

    def _query(self, statement: str, **values: Any) -> list[tuple[Any, ...]]:
        return self._server.query(statement, {"me": self._owner.key, "now": time.time(), **values})

    def _take(self, run_id: str, statement: str, **values: Any) -> int | None:
        """The token of the claim that `statement` makes, if it makes one."""
        self._owner.enrol()
        claim = uuid4()
        try:
            rows = self._query(statement, id=run_id, claim=claim, **values)
        except BaseException:
            self._owner.release(run_id, claim)  # it may have been committed all the same
            raise
        if not rows:
            return None
        token: int = rows[0][0]
        self._claims[run_id, token] = claim
        return token

    def create(
        self,
        run_id: str,
        graph: str,
        parent: str | None,
        lines: Sequence[bytes],
        position: Position,
        labels: Labels = NO_LABELS,
        after_turn: bool = False,
    ) -> int:
        if parent is not None:
            self._require(parent)
        token = self._take(
            run_id,
            sql.CREATE,
            graph=graph,
            parent=parent,
            after_turn=after_turn,
            **_batch(0, lines, position),
            **labels._asdict() | {"tags": Jsonb(dict(labels.tags))},
        )
        if token is None:
            last = self.runs(Query(thread=labels.thread, limit=1)) if after_turn else []
            if after_turn and not (last and (last[0].turn or 0) >= (labels.turn or 0) - 1):
                raise base.thread_gone(labels.thread)
            raise base.exists(run_id, self.name)
        return token

    def _take_over(self, run_id: str, statement: str, **values: Any) -> int | None:
        """`_take`, also from an owner that has died."""
        if (token := self._take(run_id, statement, **values)) is not None:
            return token
        self._owner.free_from_the_dead([run_id])
        return self._take(run_id, statement, **values)

    def claim(self, run_id: str, for_workers: bool = False) -> int:
        if (token := self._take_over(run_id, sql.CLAIM, for_workers=for_workers)) is None:
            self._require(run_id)
            raise base.taken(run_id)
        return token

    def lease(self, run_id: str, epoch: int) -> int | None:
        """Claim a running or due run for a scheduler, and give the token, if it may be had.

        The scheduler judges its own workers, so a higher epoch displaces a lower one, dead or
        alive, and a lower one never gets the run back. A live owner by `claim` is left alone.
        """
        return self._take_over(run_id, sql.LEASE, epoch=epoch)

    def standing(self, run_id: str) -> Standing | None:
        """What a scheduler needs to know of a run, if there is one."""
        rows = self._query(sql.STANDING, id=run_id)
        return Standing(*rows[0]) if rows else None

    def _require(self, run_id: str) -> Standing:
        if (standing := self.standing(run_id)) is None:
            raise base.missing(run_id, self.name)
        return standing

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> bool:
        claim = self._claims.get((run_id, token))
        if claim is None:  # even if the server has yet to hear of the release
            raise base.fenced(run_id)
        rows = self._query(sql.APPEND, id=run_id, claim=claim, **_batch(seq, lines, position))
        if position.status == "running":
            if not rows:
                raise base.fenced(run_id)
        else:
            # This ends the claim, so a repeat after a lost reply is refused though all is stored.
            if not rows and self.read(run_id, seq, seq + len(lines)) != (list(lines) or None):
                raise base.fenced(run_id)
            self._claims.pop((run_id, token), None)
        return any(cancel for (cancel,) in rows)

    def release(self, run_id: str, token: int) -> None:
        if claim := self._claims.pop((run_id, token), None):
            self._owner.release(run_id, claim)

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        rows = self._query(sql.READ, id=run_id, start=start, stop=stop)
        if not rows:
            raise base.missing(run_id, self.name)
        lines = [line for _, line in rows if line is not None]
        if len(lines) != len(range(rows[0][0])[start:stop]):
            raise StoreError(
                f"Run {run_id} in {self.name} is damaged: an event was lost. "
                "Restore it from a copy; other runs are not affected."
            )
        return lines

    def post(self, run_id: str, line: bytes, after: int, room: int) -> None:
        if not self._query(sql.POST, id=run_id, line=line, bytes=len(line), after=after, room=room):
            is_done = self._require(run_id).status == "done"
            raise base.finished(run_id) if is_done else base.full(run_id)

    def mail(self, run_id: str, after: int) -> list[bytes]:
        return [line for (line,) in self._query(sql.MAIL, id=run_id, after=after)]

    def runs(self, query: Query) -> list[RunInfo]:
        return self._server.use(lambda connection: self._list(connection, query))

    def _list(self, connection: Connection, query: Query) -> list[RunInfo]:
        where, values = _conditions(query)
        values |= {"me": self._owner.key, "limit": query.limit, "offset": query.offset}
        order = _order_of_poll(query)
        statement = (
            f"{sql.LIST} WHERE {where} ORDER BY {order or query.order}"
            " LIMIT %(limit)s OFFSET %(offset)s"
        )
        if order:
            with connection.transaction():
                connection.execute(sql.FOLLOW_THE_INDEX)
                rows = fetch(connection, statement, values)
        else:  # a rare text and a common one need different plans
            rows = fetch(connection, statement, values, plans_anew=bool(query.search))
        return [RunInfo(*row) for row in rows]

    def graphs(self) -> list[str]:
        return [name for (name,) in self._query(sql.GRAPHS)]

    def request_cancel(self, run_id: str) -> None:
        if not self._query(sql.REQUEST_CANCEL, id=run_id):
            self._require(run_id)

    def is_asked_to_cancel(self, run_id: str) -> bool:
        return bool(self._query(sql.ASKED_TO_CANCEL, id=run_id))

    def set_target(self, run_id: str, target: str) -> None:
        if not self._query(sql.SET_TARGET, id=run_id, target=target):
            raise base.missing(run_id, self.name)

    def delete(self, *run_ids: str, updated_before: float | None = None) -> None:
        def delete(connection: Connection) -> None:
            with connection.transaction():
                connection.execute(sql.LOCK, {"ids": list(run_ids)})
                base.check_deletion(partial(self._list, connection), run_ids, updated_before)
                connection.execute(sql.DELETE, {"ids": list(run_ids)})

        self._require(run_ids[0])
        self._owner.free_from_the_dead(run_ids)
        self._server.use(delete)

    def close(self) -> None:
        self._close()


def _conditions(query: Query) -> tuple[str, dict[str, Any]]:
    """A query's WHERE clause, and the values in it."""
    conditions: list[str] = []
    values: dict[str, Any] = {}
    for number, (column, operator, value) in enumerate(query.filters):
        place = f"to_timestamp(%({number})s)" if column == "updated" else f"%({number})s"
        is_many = operator == "in"
        conditions.append(f"{column} = ANY({place})" if is_many else f"{column} {operator} {place}")
        values[str(number)] = list(value) if is_many else value
    if query.is_free:
        conditions.append(f"status = 'running' AND {IS_FREE}")
    if query.is_last_turn:
        conditions.append(sql.IS_LAST_TURN)
    if query.tags:
        conditions.append("tags @> %(tags)s")
        values["tags"] = Jsonb(dict(query.tags))
    if query.search:
        conditions.append("words || outcome LIKE %(pattern)s")
        values["pattern"] = "%" + re.sub(r"[\\%_]", r"\\\g<0>", query.search) + "%"
    return " AND ".join(conditions) or "true", values


def _order_of_poll(query: Query) -> str | None:
    """For a query that workers or servers repeat, an order that only the right index gives.

    Statistics from a time of backlog would otherwise make every poll read the finished runs too.
    """
    if query.is_narrow or query.search:
        return None
    if query.due_by is not None:
        return "wakes_at"
    if query.is_free:
        return "created, number"
    return "status DESC, number DESC" if list(query.statuses) == ["running"] else None


def _batch(seq: int, lines: Sequence[bytes], position: Position) -> dict[str, Any]:
    return {"seq": seq, "end": seq + len(lines), "lines": list(lines), **position._asdict()}


def _close(server: Server, owner: Owner) -> None:
    if server.is_ours:
        owner.close()
        server.close()
