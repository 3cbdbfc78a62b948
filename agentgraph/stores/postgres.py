"""Journals in PostgreSQL, which any number of machines may share.

Every statement is safe to repeat, and every commit is synchronous, so a restart of the server
loses nothing that a caller was told is stored.
"""

import re
import time
import weakref
from collections.abc import Sequence
from dataclasses import fields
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
from agentgraph.stores.postgres_server import Server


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
    ) -> int:
        if parent is not None:
            self._require(parent)
        token = self._take(
            run_id,
            sql.CREATE,
            graph=graph,
            parent=parent,
            **_batch(0, lines, position),
            **labels._asdict() | {"tags": Jsonb(dict(labels.tags))},
        )
        if token is None:
            raise base.exists(run_id, self.name)
        return token

    def claim(self, run_id: str) -> int:
        if (token := self._take(run_id, sql.CLAIM)) is None:
            self._require(run_id)
            raise base.taken(run_id)
        return token

    def lease(self, run_id: str, epoch: int) -> int | None:
        """Claim a running or due run for a scheduler, and give the token, if it may be had.

        The scheduler judges its own workers, so a higher epoch displaces a lower one, dead or
        alive, and a lower one never gets the run back. A live owner by `claim` is left alone.
        """
        return self._take(run_id, sql.LEASE, epoch=epoch)

    def standing(self, run_id: str) -> Standing | None:
        """What a scheduler needs to know of a run, if there is one."""
        rows = self._query(sql.STANDING, id=run_id)
        return Standing(*rows[0]) if rows else None

    def _require(self, run_id: str) -> None:
        if self.standing(run_id) is None:
            raise base.missing(run_id, self.name)

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> bool:
        if (run_id, token) not in self._claims:  # even if the server has yet to hear of the release
            raise base.fenced(run_id)
        rows = self._query(sql.APPEND, id=run_id, token=token, **_batch(seq, lines, position))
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

    def post(self, run_id: str, line: bytes) -> None:
        if not self._query(sql.POST, id=run_id, line=line):
            self._require(run_id)
            raise base.finished(run_id)

    def mail(self, run_id: str, after: int) -> list[bytes]:
        return [line for (line,) in self._query(sql.MAIL, id=run_id, after=after)]

    def runs(self, query: Query) -> list[RunInfo]:
        conditions = {
            "status = ANY(%(statuses)s)": bool(query.statuses),
            "graph = %(graph)s": query.graph is not None,
            "parent = %(parent)s": query.parent is not None,
            "id >= %(prefix)s AND id < %(prefix)s || chr(127)": bool(query.prefix),
            IS_FREE: query.is_free,
            sql.IS_LAST_TURN: query.is_last_turn,
            "key = %(key)s": query.key is not None,
            "thread = %(thread)s": query.thread is not None,
            "tags @> %(tags)s": bool(query.tags),
            "graph = ANY(%(graphs)s)": bool(query.graphs),
            "words || outcome LIKE %(pattern)s": bool(query.search),
            "wakes_at <= %(due_by)s": query.due_by is not None,
            "updated < to_timestamp(%(updated_before)s)": query.updated_before is not None,
        }
        where = " AND ".join(text for text, applies in conditions.items() if applies) or "true"
        values = {part.name: getattr(query, part.name) for part in fields(query)} | {
            "statuses": list(query.statuses),
            "graphs": list(query.graphs),
            "tags": Jsonb(dict(query.tags)),
            "pattern": "%" + re.sub(r"[\\%_]", r"\\\g<0>", query.search) + "%",
            "me": self._owner.key,
        }
        rows = self._server.query(
            f"{sql.LIST} WHERE {where} ORDER BY {query.order} LIMIT %(limit)s OFFSET %(offset)s",
            values,
            plans_anew=bool(query.search),  # a rare text and a common one need different plans
        )
        return [RunInfo(*row) for row in rows]

    def graphs(self) -> list[str]:
        return [name for (name,) in self._query(sql.GRAPHS)]

    def request_cancel(self, run_id: str) -> None:
        self._set(run_id, "cancel_requested", True)

    def is_asked_to_cancel(self, run_id: str) -> bool:
        return bool(self._query(sql.ASKED_TO_CANCEL, id=run_id))

    def set_target(self, run_id: str, target: str) -> None:
        self._set(run_id, "target", target)

    def set_scheduled(self, run_id: str) -> None:
        self._set(run_id, "scheduled", True)

    def _set(self, run_id: str, column: str, value: object) -> None:
        statement = f"UPDATE agentgraph.runs SET {column} = %(value)s WHERE id = %(id)s RETURNING 1"
        if not self._query(statement, id=run_id, value=value):
            raise base.missing(run_id, self.name)

    def delete(self, run_id: str) -> None:
        self._require(run_id)
        self._query(sql.DELETE, id=run_id)
        if self.standing(run_id):
            children = self.runs(Query(parent=run_id, limit=1))
            raise base.has_child(run_id, children[0].id) if children else base.taken(run_id)

    def close(self) -> None:
        self._close()


def _batch(seq: int, lines: Sequence[bytes], position: Position) -> dict[str, Any]:
    return {"seq": seq, "end": seq + len(lines), "lines": list(lines), **position._asdict()}


def _close(server: Server, owner: Owner) -> None:
    if server.is_ours:
        owner.close()
        server.close()
