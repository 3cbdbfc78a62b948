"""Journals in PostgreSQL, which any number of machines may share.

Every statement is safe to repeat, and every commit is synchronous, so a restart of the server
loses nothing that a caller was told is stored.
"""

from __future__ import annotations

import os
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any, NamedTuple, TypeVar
from uuid import UUID, uuid4

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import Jsonb
from psycopg_pool import ConnectionPool
from tenacity import (
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_when_event_set,
    wait_fixed,
    wait_random_exponential,
)

from agentgraph.errors import StoreError
from agentgraph.journal.events import Status
from agentgraph.stores import base
from agentgraph.stores.base import (
    AT_REST,
    CALLER,
    COLUMNS,
    ENDED,
    NO_LABELS,
    Labels,
    News,
    Position,
    Query,
    RunInfo,
    Snapshot,
    UnreachableError,
)
from agentgraph.stores.postgres_schema import INDEXED_TEXT, Connection, prepare
from agentgraph.stores.search import SHORTEST_JOINED, spaced_out
from agentgraph.support.secrets import without_password

# For a row of `runs`. The lock can be had only when the session that held it is gone.
IS_FREE = "(owner IS NULL OR owner <> %(me)s AND pg_try_advisory_xact_lock_shared(owner))"
_ADD_LINES = """
INSERT INTO agentgraph.events
SELECT number, %(seq)s + place - 1, line
FROM run, unnest(%(lines)b::bytea[]) WITH ORDINALITY AS given (line, place)
ON CONFLICT DO NOTHING
"""
# The lock on the turn before makes this and a deletion of its thread wait for each other.
CREATE = f"""
WITH ticked AS (
    UPDATE agentgraph.schedules SET tick = %(tick)s
    WHERE name = %(schedule)s AND tick < %(tick)s RETURNING 1
), run AS (
    INSERT INTO agentgraph.runs (
        id, graph, status, node, steps, tokens, wakes_at, waits_for, mail, parent, events, owner,
        claim, key, thread, turn, problem, scheduled, untold, cost, caller, in_doubt, in_flight,
        failed_calls, earlier_doubts
    )
    SELECT
        %(id)s, %(graph)s, %(status)s, %(node)s, %(steps)s, %(tokens)s, %(wakes_at)s, %(waits_for)s,
        %(mail)s, %(parent)s, %(end)s, CASE WHEN %(scheduled)s THEN NULL ELSE %(me)s END,
        %(claim)s, %(key)s, %(thread)s, %(turn)s, %(problem)s,
        coalesce(%(scheduled)s, false), CASE WHEN %(scheduled)s THEN 1 END,
        %(cost)s, %(caller)s, %(in_doubt)s, %(in_flight)s, %(failed_calls)s, %(earlier_doubts)s
    WHERE (%(schedule)s::text IS NULL OR EXISTS (SELECT FROM ticked)) AND (NOT %(after_turn)s OR EXISTS (
        SELECT FROM agentgraph.runs WHERE thread = %(thread)s AND turn = %(turn)s::bigint - 1
        FOR KEY SHARE
    ))
    ON CONFLICT DO NOTHING
    RETURNING number, token
), added AS ({_ADD_LINES}),
labelled AS (
    INSERT INTO agentgraph.labels
    SELECT number, %(tags)s, %(subject)s, %(forked_from)s, %(words)s, %(outcome)s FROM run
)
SELECT token FROM run
UNION ALL SELECT token FROM agentgraph.runs WHERE id = %(id)s AND claim = %(claim)s
"""
LAST_TICK = """
INSERT INTO agentgraph.schedules VALUES (%(schedule)s, %(now)s)
ON CONFLICT (name) DO UPDATE SET tick = schedules.tick RETURNING tick
"""
APPEND = f"""
WITH run AS (
    UPDATE agentgraph.runs
    SET status = %(status)s, node = %(node)s, steps = %(steps)s, tokens = %(tokens)s,
        cost = %(cost)s, updated = now(), events = greatest(events, %(end)s),
        scheduled = coalesce(%(scheduled)s, scheduled),
        untold = CASE WHEN NOT %(scheduled)s OR %(status)s IN {ENDED} THEN NULL
            WHEN %(scheduled)s AND NOT leased THEN token + mail ELSE untold END,
        crashes = CASE WHEN %(has_moved)s OR %(status)s <> 'running' THEN 0 ELSE crashes END,
        cancel_requested = cancel_requested AND %(status)s NOT IN {ENDED},
        waits_for = %(waits_for)s, problem = %(problem)s,
        in_doubt = %(in_doubt)s, in_flight = %(in_flight)s,
        failed_calls = %(failed_calls)s, earlier_doubts = %(earlier_doubts)s,
        wakes_at = CASE WHEN (cancel_requested OR mail > %(mail)s) AND %(status)s IN {AT_REST}
            THEN %(now)s::float8 ELSE %(wakes_at)s::float8 END,
        owner = CASE WHEN %(status)s = 'running' THEN owner END
    WHERE id = %(id)s AND claim = %(claim)s AND owner IS NOT NULL AND events >= %(seq)s
    RETURNING number, cancel_requested, mail
), added AS ({_ADD_LINES}),
labelled AS (
    UPDATE agentgraph.labels SET outcome = %(outcome)s FROM run
    WHERE %(status)s <> 'running' AND labels.run = number AND outcome <> %(outcome)s
)
SELECT CASE WHEN cancel_requested THEN 'cancel' WHEN mail > %(mail)s THEN 'mail' END FROM run
"""
_CRASHES = f"crashes + (owner IS NOT NULL AND {IS_FREE})::integer"
_TAKE = "UPDATE agentgraph.runs SET owner = %(me)s, claim = %(claim)s, token = token + 1"
CLAIM = f"""
{_TAKE}, leased = false, scheduled = scheduled OR %(for_workers)s
WHERE id = %(id)s AND (claim = %(claim)s OR owner IS NULL)
RETURNING token
"""
LEASE = f"""
{_TAKE}, leased = true, scheduled = true, epoch = %(epoch)s, crashes = {_CRASHES}, untold = NULL
WHERE id = %(id)s AND (status = 'running' OR wakes_at <= %(now)s)
    AND (claim = %(claim)s OR epoch < %(epoch)s AND (leased OR owner IS NULL))
RETURNING token
"""
READ = """
SELECT events, line FROM agentgraph.runs LEFT JOIN agentgraph.events
    ON run = number AND seq >= %(start)s + events * (%(start)s < 0)::integer
    AND seq < coalesce(%(stop)s, events)
WHERE id = %(id)s ORDER BY seq
"""
# The first row has the count of events and any snapshot, and each other row has a line.
READ_RECENT = """
WITH head AS (
    SELECT number, events, seq, body FROM agentgraph.runs
    LEFT JOIN agentgraph.snapshots ON run = number WHERE id = %(id)s
)
SELECT -1, events, seq, body FROM head
UNION ALL SELECT seq, NULL, NULL, line FROM agentgraph.events
WHERE run = (SELECT number FROM head)
    AND seq >= (SELECT coalesce(seq, 0) FROM head) AND seq < (SELECT events FROM head)
ORDER BY 1
"""
SAVE_SNAPSHOT = """
WITH run AS (
    SELECT number FROM agentgraph.runs
    WHERE id = %(id)s AND claim = %(claim)s AND owner IS NOT NULL FOR SHARE
), indexed AS (
    INSERT INTO agentgraph.read_keys
    SELECT number, key, %(seq)s FROM run, unnest(%(keys)b::bytea[]) AS key ON CONFLICT DO NOTHING
)
INSERT INTO agentgraph.snapshots SELECT number, %(seq)s, %(body)b FROM run
ON CONFLICT (run) DO UPDATE SET seq = excluded.seq, body = excluded.body
"""
# One look into the index for each key, whatever the planner's statistics say.
FIND_KEYS = """
SELECT wanted FROM agentgraph.runs, unnest(%(keys)b::bytea[]) AS wanted
WHERE id = %(id)s
    AND (SELECT seq FROM agentgraph.read_keys WHERE run = number AND key = wanted) <= %(seq)s
"""
READ_CHAIN = """
WITH RECURSIVE chain AS (
    SELECT number, id, parent, events FROM agentgraph.runs WHERE id = %(id)s
    UNION SELECT earlier.* FROM chain, LATERAL (
        SELECT number, id, parent, events FROM agentgraph.runs
        WHERE id = chain.parent AND thread IS NOT NULL LIMIT 1
    ) AS earlier
)
SELECT id, events, ARRAY(SELECT line FROM agentgraph.events WHERE run = number ORDER BY seq) FROM chain
"""
_COMPUTED = {
    "created": "date_part('epoch', created)",
    "updated": "date_part('epoch', updated)",
    "owned": f"NOT {IS_FREE}",
    "crashes": _CRASHES,
    "tags": "coalesce(tags, '{}')",
    "subject": "coalesce(subject, '')",
}
LIST = f"""
SELECT {", ".join(f"{_COMPUTED.get(column, column)} AS _{column}" for column in COLUMNS)}
FROM agentgraph.runs LEFT JOIN agentgraph.labels ON run = number
"""
_WAKE = f"wakes_at = CASE WHEN status IN {AT_REST} THEN least(wakes_at, %(now)s) END"
# A repeat posts the event twice, and its key then shows the second for what it is.
POST = f"""
WITH run AS (
    UPDATE agentgraph.runs SET mail = mail + 1, mail_bytes = mail_bytes + %(bytes)s, {_WAKE},
        untold = CASE WHEN status IN {AT_REST} THEN token + mail + 1 ELSE untold END
    WHERE id = %(id)s AND status <> 'done' AND mail_bytes + %(bytes)s <= %(room)s + coalesce(
        (SELECT bytes_so_far FROM agentgraph.mail WHERE run = runs.number AND mail.number = %(after)s), 0
    )
    RETURNING number, mail, mail_bytes
)
INSERT INTO agentgraph.mail SELECT number, mail, %(line)b, mail_bytes FROM run RETURNING 1
"""
REQUEST_CANCEL = f"""
UPDATE agentgraph.runs SET cancel_requested = true, {_WAKE}
WHERE id = %(id)s AND owner IS NOT NULL RETURNING 1
"""
SET_TARGET = "UPDATE agentgraph.runs SET target = %(target)s WHERE id = %(id)s RETURNING 1"
MAIL = """
SELECT line FROM agentgraph.mail JOIN agentgraph.runs ON run = runs.number
WHERE id = %(id)s AND mail.number > %(after)s ORDER BY mail.number
"""
LOCK = "SELECT 1 FROM agentgraph.runs WHERE id = ANY(%(ids)s) ORDER BY number FOR UPDATE"
ADD_DELETED_KEYS = """
INSERT INTO agentgraph.deleted_keys SELECT unnest(%(hashes)s::bigint[]) ON CONFLICT DO NOTHING
"""
WAS_DELETED = "SELECT 1 FROM agentgraph.deleted_keys WHERE hash = %(hash)s"
DELETE = "DELETE FROM agentgraph.runs WHERE id = ANY(%(ids)s)"
# One look into the index for each name.
GRAPHS = """
WITH RECURSIVE names (name) AS (
    SELECT min(graph) FROM agentgraph.runs
    UNION ALL
    SELECT (SELECT min(graph) FROM agentgraph.runs WHERE graph > name) FROM names WHERE name IS NOT NULL
)
SELECT name FROM names WHERE name IS NOT NULL
"""
LEASE_STATE = """
SELECT status, epoch, wakes_at, graph, untold, coalesce(caller, thread, '')
FROM agentgraph.runs WHERE id = %(id)s
"""
FIRST_QUEUED = f"""
SELECT id, lane FROM agentgraph.runs
WHERE status = 'running' AND graph = %(graph)s AND lane >= %(lane)s AND scheduled AND {IS_FREE}
ORDER BY lane, number LIMIT 1
"""
UNTOLD = """
SELECT id, untold FROM agentgraph.runs WHERE graph = %(graph)s AND untold IS NOT NULL
ORDER BY untold LIMIT %(limit)s
"""
MARK_TOLD = "UPDATE agentgraph.runs SET untold = NULL WHERE id = %(id)s AND untold = %(untold)s"
ASKED_TO_CANCEL = "SELECT 1 FROM agentgraph.runs WHERE id = %(id)s AND cancel_requested"
IS_LAST_TURN = "turn = (SELECT max(turn) FROM agentgraph.runs AS r WHERE r.thread = runs.thread)"
COUNT_FREE = f"""
SELECT count(*) FROM agentgraph.runs WHERE graph = %(graph)s AND status = 'running' AND {IS_FREE}
"""
_FIRST = """(
    SELECT number FROM agentgraph.runs AS r WHERE status = 'running' AND {} ORDER BY lane, number LIMIT 1
)"""
_FIRST_PAST = _FIRST.format(f"graph = %(graph)s AND {IS_FREE} AND lane > {{}}")
HEADS = f"""number = ANY(ARRAY(
    WITH RECURSIVE heads (head) AS (
        SELECT {_FIRST_PAST.format("%(after)s")}
        UNION ALL SELECT (SELECT {_FIRST_PAST} FROM agentgraph.runs AS last WHERE last.number = head)
        FROM heads WHERE head IS NOT NULL
    ) SELECT head FROM heads LIMIT %(limit)s
))"""
# With "=" for the lane, other indexes would give the order too.
IS_NEXT = "(thread IS NULL OR number = {})".format(
    _FIRST.format("graph = runs.graph AND lane >= runs.lane")
)


class LeaseState(NamedTuple):
    """What a scheduler needs to know of a run. `epoch` is the highest that it was leased with.

    `untold` numbers its latest request, unless the scheduler has been told of that.
    `party` is its caller, or else its thread.
    """

    status: Status
    epoch: int
    wakes_at: float | None
    graph: str
    untold: int | None
    party: str


class PostgresBackend:
    """A `Backend` whose runs Temporal's workers can also `lease`. `id` is unique to the store."""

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
        """Run a statement that claims a run, and give the token, or None if it made no claim."""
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
        if parent is not None and not after_turn:  # which the statement checks
            self._require(parent)
        schedule, tick = base.tick_of(labels, position) or (None, None)
        token = self._take(
            run_id,
            CREATE,
            schedule=schedule,
            tick=tick,
            caller=labels.tags.get(CALLER),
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
        if position.scheduled:
            del self._claims[run_id, token]
        return token

    def last_tick(self, schedule: str, now: float) -> float:
        return float(self._query(LAST_TICK, schedule=schedule, now=now)[0][0])

    def _take_over(self, run_id: str, statement: str, **values: Any) -> int | None:
        """Claim a run as `_take` does, first freeing it if its owner has died."""
        if (token := self._take(run_id, statement, **values)) is not None:
            return token
        self._owner.free_from_the_dead([run_id])
        return self._take(run_id, statement, **values)

    def claim(self, run_id: str, for_workers: bool = False) -> int:
        if (token := self._take_over(run_id, CLAIM, for_workers=for_workers)) is None:
            self._require(run_id)
            raise base.taken(run_id)
        return token

    def lease(self, run_id: str, epoch: int) -> int | None:
        """Claim a running or due run for a scheduler, and give the token, if it may be had.

        The scheduler judges its own workers, so a higher epoch displaces a lower one, dead or
        alive, and a lower one never gets the run back. A live owner by `claim` is left alone.
        """
        return self._take_over(run_id, LEASE, epoch=epoch)

    def lease_state(self, run_id: str) -> LeaseState | None:
        """Read a run's `LeaseState`, or give None if there is no such run."""
        rows = self._query(LEASE_STATE, id=run_id)
        return LeaseState(*rows[0]) if rows else None

    def untold(self, graph: str, limit: int) -> set[tuple[str, int]]:
        """The id and `untold` of runs with a request that no scheduler has been told of."""
        values = {"graph": graph, "limit": limit}
        rows = self._server.use(lambda connection: _poll(connection, UNTOLD, values))
        return {(run_id, untold) for run_id, untold in rows}

    def first_queued(self, turn: RunInfo) -> str | None:
        """The id of the earliest queued turn in the thread of this one."""
        values = {"graph": turn.graph, "lane": base.lane_of(turn), "me": self._owner.key}
        rows = self._server.use(lambda connection: _poll(connection, FIRST_QUEUED, values))
        return next((id for id, lane in rows if lane == values["lane"]), None)

    def mark_told(self, run_id: str, untold: int) -> None:
        """Note that a scheduler knows of a run's request. A later request stays untold."""
        self._query(MARK_TOLD, id=run_id, untold=untold)

    def _require(self, run_id: str) -> LeaseState:
        if (state := self.lease_state(run_id)) is None:
            raise base.missing(run_id, self.name)
        return state

    def append(
        self,
        run_id: str,
        token: int,
        seq: int,
        lines: Sequence[bytes],
        position: Position,
        sync: bool,
    ) -> News:
        claim = self._claims.get((run_id, token))
        if claim is None:  # even if the server has yet to hear of the release
            raise base.fenced(run_id)
        rows = self._query(APPEND, id=run_id, claim=claim, **_batch(seq, lines, position))
        if position.status == "running":
            if not rows:
                raise base.fenced(run_id)
        else:
            # This ends the claim, so a repeat after a lost reply is refused though all is stored.
            if not rows and self.read(run_id, seq, seq + len(lines)) != (list(lines) or None):
                raise base.fenced(run_id)
            self._claims.pop((run_id, token), None)
        return rows[0][0] if rows else None

    def release(self, run_id: str, token: int) -> None:
        if claim := self._claims.pop((run_id, token), None):
            self._owner.release(run_id, claim)

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        rows = self._query(READ, id=run_id, start=start, stop=stop)
        if not rows:
            raise base.missing(run_id, self.name)
        lines = [line for _, line in rows if line is not None]
        return self._complete(run_id, lines, range(rows[0][0])[start:stop])

    def read_chain(self, run_id: str) -> dict[str, list[bytes]]:
        rows = self._query(READ_CHAIN, id=run_id)
        return {id: lines for id, count, lines in rows if len(lines) == count}

    def read_recent(self, run_id: str) -> tuple[Snapshot | None, list[bytes]]:
        if not (rows := self._query(READ_RECENT, id=run_id)):
            raise base.missing(run_id, self.name)
        _, stored, seq, body = rows[0]
        lines = self._complete(run_id, [row[-1] for row in rows[1:]], range(seq or 0, stored))
        return None if seq is None else Snapshot(seq, body), lines

    def _complete(self, run_id: str, lines: list[bytes], wanted: range) -> list[bytes]:
        if len(lines) != len(wanted):
            raise StoreError(
                f"Run {run_id} in {self.name} is damaged: an event was lost. "
                "Restore it from a copy; other runs are not affected."
            )
        return lines

    def save_snapshot(
        self, run_id: str, token: int, snapshot: Snapshot, keys: Collection[bytes]
    ) -> None:
        claim = self._claims.get((run_id, token))
        self._query(SAVE_SNAPSHOT, id=run_id, claim=claim, keys=list(keys), **snapshot._asdict())

    def find_keys(self, run_id: str, seq: int, keys: Collection[bytes]) -> set[bytes]:
        return {key for (key,) in self._query(FIND_KEYS, id=run_id, seq=seq, keys=list(keys))}

    def post(self, run_id: str, line: bytes, after: int, room: int) -> None:
        if not self._query(POST, id=run_id, line=line, bytes=len(line), after=after, room=room):
            is_done = self._require(run_id).status == "done"
            raise base.finished(run_id) if is_done else base.full(run_id)

    def mail(self, run_id: str, after: int) -> list[bytes]:
        return [line for (line,) in self._query(MAIL, id=run_id, after=after)]

    def runs(self, query: Query) -> list[RunInfo]:
        return self._server.use(lambda connection: self._list(connection, query))

    def _list(self, connection: Connection, query: Query) -> list[RunInfo]:
        where, values = _conditions(query)
        values |= {"me": self._owner.key, "limit": query.limit, "offset": query.offset}
        order = _order_of_poll(query)
        # With the page's size as a value, a large store's planner would plan each call anew.
        page = f"LIMIT {'ALL' if query.limit is None else int(query.limit)}"
        if not (order or query.is_narrow):  # a rare status and a common one need different plans
            page = "LIMIT %(limit)s"
        page += " OFFSET %(offset)s" if query.offset else ""
        statement = f"{LIST} WHERE {where} ORDER BY {order or query.order} {page}"
        if order:
            rows = _poll(connection, statement, values)
        else:  # a rare text and a common one need different plans
            rows = fetch(connection, statement, values, plans_anew=bool(query.search))
        return [RunInfo(*row) for row in rows]

    def count_free(self, graph: str) -> int:
        return int(self._query(COUNT_FREE, graph=graph)[0][0])

    def graphs(self) -> list[str]:
        return [name for (name,) in self._query(GRAPHS)]

    def request_cancel(self, run_id: str) -> None:
        if not self._query(REQUEST_CANCEL, id=run_id):
            self._require(run_id)

    def is_asked_to_cancel(self, run_id: str) -> bool:
        return bool(self._query(ASKED_TO_CANCEL, id=run_id))

    def set_target(self, run_id: str, target: str) -> None:
        if not self._query(SET_TARGET, id=run_id, target=target):
            raise base.missing(run_id, self.name)

    def delete(self, *run_ids: str, updated_before: float | None = None) -> None:
        def delete(connection: Connection) -> None:
            with connection.transaction():
                connection.execute(LOCK, {"ids": list(run_ids)})
                runs = partial(self._list, connection)
                if hashes := base.check_deletion(runs, run_ids, updated_before):
                    connection.execute(ADD_DELETED_KEYS, {"hashes": hashes})
                connection.execute(DELETE, {"ids": list(run_ids)})

        self._require(run_ids[0])
        self._owner.free_from_the_dead(run_ids)
        self._server.use(delete)

    def was_deleted(self, key: str) -> bool:
        return bool(self._query(WAS_DELETED, hash=base.key_hash(key)))

    def erasing(self, wait: bool) -> nullcontext[None]:
        return nullcontext()

    def close(self) -> None:
        self._close()


def _conditions(query: Query) -> tuple[str, dict[str, Any]]:
    """A query's WHERE clause, and the values in it."""
    if query.heads:
        after, per_caller = query.heads
        heads = HEADS.format("coalesce(last.caller, '') || chr(2)" if per_caller else "last.lane")
        return heads, {"graph": query.graph, "after": after}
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
        conditions.append(IS_LAST_TURN)
    if query.is_next:
        conditions.append(IS_NEXT)
    if query.is_risky:
        conditions.append(base.IS_RISKY)
    if query.is_leaf:
        conditions.append(base.IS_LEAF.format(runs="agentgraph.runs"))
    if _is_for_a_callers_threads(query):
        conditions.append("caller = %(caller)s AND thread IS NOT NULL AND tags @> %(tags)s")
        values |= {"caller": query.tags[CALLER], "tags": Jsonb(dict(query.tags))}
    elif query.tags:
        # With a page's limit, the planner would read everyone's runs until it had found enough.
        by_index = "number = ANY(ARRAY(SELECT run FROM agentgraph.labels WHERE tags @> %(tags)s))"
        conditions.append(by_index if query.is_last_turn else "tags @> %(tags)s")
        values["tags"] = Jsonb(dict(query.tags))
    for n, word in enumerate(sorted(query.search, key=len)):  # short ones are the cheapest to try
        part = "%" + re.sub(r"[\\%_]", r"\\\g<0>", word) + "%"
        # Bytes are searched twice as fast as text, which counts where no index can help.
        has = f"textsend(words || outcome) LIKE %(bytes{n})s"
        values |= {f"part{n}": part, f"bytes{n}": part.encode(), f"spaced{n}": spaced_out(word)}
        if len(word) >= SHORTEST_JOINED:
            # In `coalesce`, or the planner would count the word's rarity twice.
            sure = f"coalesce({has} OR words || outcome ~ %(spaced{n})s, false)"
            has = f"{INDEXED_TEXT} LIKE %(part{n})s AND {sure}"
        conditions.append(has)
    return " AND ".join(conditions) or "true", values


def _poll(connection: Connection, statement: str, values: Values) -> Rows:
    """Run a query on the index that gives its order, whatever the planner's statistics say."""
    with connection.transaction():
        connection.execute(
            "SET LOCAL enable_sort = off; SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
        )
        return fetch(connection, statement, values)


def _order_of_poll(query: Query) -> str | None:
    """For a query that workers or servers repeat, an order that only the right index gives.

    Statistics from a time of backlog would otherwise make every poll read the finished runs too.
    """
    if query.is_next:
        return "id"
    if query.heads:
        return "number"
    if query.is_narrow or query.search:
        return None
    if _is_for_a_callers_threads(query):
        return "caller DESC, graph DESC, number DESC"
    if query.due_by is not None:
        return "wakes_at"
    if query.is_free:
        return "created, number"
    return "status DESC, number DESC" if list(query.statuses) == ["running"] else None


def _is_for_a_callers_threads(query: Query) -> bool:
    return query.is_last_turn and query.graph is not None and CALLER in query.tags


def _batch(seq: int, lines: Sequence[bytes], position: Position) -> dict[str, Any]:
    return {"seq": seq, "end": seq + len(lines), "lines": list(lines), **position._asdict()}


def _close(server: Server, owner: Owner) -> None:
    if server.is_ours:
        owner.close()
        server.close()


_RELEASE = """
UPDATE agentgraph.runs SET owner = NULL, crashes = 0
WHERE id = %(id)s AND claim = %(claim)s AND owner IS NOT NULL
"""
_ABSENT = f"""
SELECT DISTINCT owner FROM agentgraph.runs WHERE id = ANY(%(ids)s) AND owner IS NOT NULL AND {IS_FREE}
"""
# It looks 20 times a second. As one statement, it begins anew if the server restarts meanwhile.
_COMES_BACK = """
SELECT 1 FROM generate_series(1, ceil(20 * greatest(
    %(seconds)s, %(after_outage)s - date_part('epoch', now() - pg_postmaster_start_time())
))::integer)
WHERE CASE WHEN pg_try_advisory_lock_shared(%(owner)s)
    THEN pg_advisory_unlock_shared(%(owner)s) AND pg_sleep(0.05) IS NULL ELSE true END
LIMIT 1
"""
_FREE_ITS_RUNS = f"""
UPDATE agentgraph.runs SET owner = NULL, crashes = crashes + 1
WHERE owner = %(owner)s AND (id = ANY(%(ids)s) OR status = 'running') AND {IS_FREE}
"""
_TICK_SECONDS = 0.25
# How long an owner gets to take its lock again. After an outage it may first wait out a timeout.
_RETURN_SECONDS, _RETURN_AFTER_OUTAGE_SECONDS = 2.0, 15.0


class Owner:
    """Shows that this store is alive, and finds out whether other owners are.

    Each open store that advances runs holds a session advisory lock, whose key its claims carry.
    The server frees that lock when the process dies. A restart or a lost connection frees it too,
    so a thread takes it again, and an owner counts as dead only once its lock has stayed free.
    """

    def __init__(self, server: Server) -> None:
        self.key = secrets.randbits(63)
        self._server = server
        self._unreleased: list[dict[str, object]] = []
        self._held = threading.Event()
        self._closing = threading.Event()
        self._starting = threading.Lock()
        self._judging = threading.Lock()
        self._lost_at = self._back_at = -inf
        self._keeper = threading.Thread(target=self._keep, name="agentgraph-owner", daemon=True)

    def enrol(self) -> None:
        """Count as alive from now until `close`."""
        self._server.check_usable()
        with self._starting:
            if self._keeper.ident is None:
                self._keeper.start()
        if not self._held.wait(_patience()):
            raise UnreachableError(
                f"The store {self._server.name} cannot be reached. Check that the server is up "
                "and has a connection to spare, then try again."
            )

    def release(self, run_id: str, claim: UUID) -> None:
        """End a claim, now or as soon as the server is back."""
        values: dict[str, object] = {"id": run_id, "claim": claim}
        try:
            self._server.query(_RELEASE, values, patient=False)
        except StoreError:
            self._unreleased.append(values)

    def free_from_the_dead(self, run_ids: Sequence[str]) -> None:
        """End the claims on these runs whose owners are dead. Making sure of that takes a while."""
        values = {"ids": list(run_ids), "me": self.key}
        if not self._server.query(_ABSENT, values):
            return
        with self._judging:  # one wait serves all the runs of an owner, and holds one connection
            for (owner,) in self._server.query(_ABSENT, values):
                if not self._comes_back(owner):
                    self._server.query(_FREE_ITS_RUNS, values | {"owner": owner})

    def _comes_back(self, owner: int) -> bool:
        def watch(connection: Connection) -> Rows:
            since_outage = 0 if self._lost_at > self._back_at else time.monotonic() - self._back_at
            seconds = max(_RETURN_SECONDS, _RETURN_AFTER_OUTAGE_SECONDS - since_outage)
            values = {
                "owner": owner,
                "seconds": seconds,
                "after_outage": _RETURN_AFTER_OUTAGE_SECONDS,
            }
            return fetch(connection, _COMES_BACK, values)

        return bool(self._server.use(watch))

    def _keep(self) -> None:
        Retrying(
            retry=retry_if_exception_type(psycopg.Error),
            wait=wait_fixed(_TICK_SECONDS),
            stop=stop_when_event_set(self._closing),
            retry_error_callback=lambda _: None,
        )(self._hold)

    def _hold(self) -> None:
        with self._server.connect() as session:
            session.execute("SELECT pg_advisory_lock(%s)", [self.key])
            if self._lost_at > self._back_at:
                self._back_at = time.monotonic()
            self._held.set()
            try:
                while not self._closing.wait(_TICK_SECONDS):
                    session.execute("")  # raises once the session is lost
                    while self._unreleased:
                        session.execute(_RELEASE, self._unreleased[0])
                        del self._unreleased[0]
                # Closing frees it too, but only a moment after `close` has returned.
                session.execute("SELECT pg_advisory_unlock_all()")
            finally:
                self._lost_at = time.monotonic()
                self._held.clear()

    def close(self) -> None:
        """Stop counting as alive."""
        self._closing.set()
        if self._keeper.is_alive() and self._keeper is not threading.current_thread():
            self._keeper.join(timeout=5)


Rows = list[tuple[Any, ...]]
Values = Mapping[str, Any]
T = TypeVar("T")
POOL_SIZE = 8
PATIENCE_SECONDS, _IMPATIENT_SECONDS, _TRY_SECONDS = 60.0, 2.0, 0.1

# A machine that loses power closes no socket, so both ends probe. They give up after about 10 s.
_CLIENT_DEFAULTS = {
    "fallback_application_name": "agentgraph",
    "connect_timeout": "10",
    "keepalives_idle": "4",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_SESSION = """
SET tcp_keepalives_idle = 4;
SET tcp_keepalives_interval = 2;
SET tcp_keepalives_count = 3;
SET tcp_user_timeout = 10000;
SET idle_in_transaction_session_timeout = 10000;
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
# The SQLSTATEs of a lost connection, a deadlock, too many clients, and a server going down or up.
_PASSING = ("08", "40", "53300", "57P")
_ADVICE = {
    "53100": "Free some space on the server, then recover the run",
    "42501": "Grant this user the schema agentgraph, or the right to create it",
    "42P07": "Another program uses the schema agentgraph, so choose another database",
    "23503": "A run that this one builds on was deleted meanwhile",
    "25006": "Name the primary server, not a replica",
}


class Server:
    """A pool of connections, on which every write but a deletion is one statement.

    So a client that freezes holds no row lock that would keep another from taking its runs over.
    """

    def __init__(self, url: str) -> None:
        self.name = without_password(url)
        self._settings = _CLIENT_DEFAULTS | _parse(url) | {"client_encoding": "utf8"}
        self._pid = os.getpid()
        self._outage: str | None = None  # what the last caller that gave up was told
        self._trying = threading.Lock()
        self._pool = ConnectionPool(
            kwargs={**self._settings, "autocommit": True},
            configure=_configure,
            min_size=1,
            max_size=POOL_SIZE,
            open=False,
            # Short, so that the pool's own back-off never outgrows the retries in `query`.
            timeout=2,
            reconnect_timeout=1,
            name="agentgraph",
        )

    def connect(self) -> Connection:
        """A connection outside the pool."""
        settings: dict[str, Any] = self._settings
        connection = psycopg.connect(autocommit=True, **settings)
        try:
            _configure(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def open(self) -> None:
        """Start the pool."""
        self._pool.open()

    def query(self, statement: str, values: Values, *, patient: bool = True) -> Rows:
        """The rows of a statement, which must be safe to repeat: a reply can be lost after a commit."""
        return self.use(lambda connection: fetch(connection, statement, values), patient=patient)

    def use(self, work: Callable[[Connection], T], *, patient: bool = True) -> T:
        """Do `work` on a connection of the pool, and again if that is lost."""

        def once() -> T:
            with self._pool.connection() as connection:
                result = work(connection)
            self._outage = None
            return result

        def may_retry(error: BaseException) -> bool:
            return _may_pass(error) and not self._pool.closed and time.monotonic() < deadline

        self.check_usable()
        deadline = time.monotonic() + (_patience() if patient else 0)
        # In an outage, one impatient caller at a time tries, and the others are refused at once.
        outage = self._outage if base.is_impatient.get() else None
        if outage and not self._trying.acquire(timeout=_TRY_SECONDS):
            raise UnreachableError(outage)
        try:
            try:  # the first try is bare, since a policy costs a fifth of a statement
                return once()
            except psycopg.Error as error:
                if not may_retry(error):
                    raise
            wait = wait_random_exponential(0.01, max=0.5)
            return Retrying(retry=retry_if_exception(may_retry), wait=wait)(once)
        except psycopg.Error as error:
            explained = self.explain(error)
            self._outage = str(explained) if _may_pass(error) else None
            raise explained from None
        finally:
            if outage:
                self._trying.release()

    def check_usable(self) -> None:
        """Refuse a store that is closed, or belongs to another process."""
        if not self.is_ours:
            raise StoreError(
                f"The store {self.name} was opened before a fork. Open it in each process."
            )
        if self._pool.closed:
            raise StoreError(f"The store {self.name} is closed. Use it inside its `with` block.")

    @property
    def is_ours(self) -> bool:
        """Whether this process made the connections."""
        return os.getpid() == self._pid

    def explain(self, error: psycopg.Error) -> StoreError:
        """Turn an error of psycopg's into one that names the cause and the fix."""
        reason = " ".join(str(error).partition("\n")[0].split()).rstrip(".")
        if _may_pass(error):
            return UnreachableError(
                f"The store {self.name} cannot be reached ({reason}). Check that the server is up "
                "and that the URL and password are right, then try again or recover the run."
            )
        advice = _ADVICE.get(error.sqlstate or "", "See the server's log")
        return StoreError(f"The store {self.name} cannot be used ({reason}). {advice}.")

    def close(self) -> None:
        """Close the pool."""
        self._pool.close(timeout=1)


def fetch(connection: Connection, statement: str, values: Values, plans_anew: bool = False) -> Rows:
    """The rows of a statement. With `plans_anew`, its plan is made for these very values."""
    cursor = connection.execute(
        statement, values, prepare=False if plans_anew else None, binary=True
    )
    return [] if cursor.rownumber is None else cursor.fetchall()


def _patience() -> float:
    return _IMPATIENT_SECONDS if base.is_impatient.get() else PATIENCE_SECONDS


def _configure(connection: Connection) -> None:
    connection.execute(_SESSION)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, psycopg.OperationalError) and (
        error.sqlstate is None or error.sqlstate.startswith(_PASSING)
    )


def _parse(url: str) -> dict[str, Any]:
    # The messages quote nothing: in a URL that is misread, any part may be a piece of the password.
    problem = StoreError(
        "The store's URL is not valid. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "and percent-encode any @ / % & or space within a part."
    )
    if not re.fullmatch(r"\w+://([^@/\s]*@)?[^@\s]*", url):
        raise problem
    try:
        return conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        pass
    raise problem
