"""Journals in PostgreSQL, which any number of machines may share.

Every statement is safe to repeat, and every commit is synchronous, so a restart of the server
loses nothing that a caller was told is stored.
"""

from __future__ import annotations

import re
import time
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import psycopg
from psycopg.types.json import Jsonb

from agentgraph.errors import StoreError
from agentgraph.journal.events import Status
from agentgraph.stores import base
from agentgraph.stores.base import (
    AT_REST,
    CALLER,
    COLUMNS,
    COPIED,
    ENDED,
    NO_LABELS,
    Filter,
    Labels,
    News,
    Position,
    Query,
    RunInfo,
    Snapshot,
)
from agentgraph.stores.listing import Listing, every
from agentgraph.stores.postgres_connection import IS_FREE, Owner, Rows, Server, Values, fetch
from agentgraph.stores.postgres_schema import INDEXED_TEXT, Connection, prepare
from agentgraph.stores.search import SHORTEST_JOINED, spaced_out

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
        id, graph, parent, events, claim, key, thread, turn, caller, wakes_at, mail,
        owner, scheduled, untold, {", ".join(COPIED)}
    )
    SELECT
        %(id)s, %(graph)s, %(parent)s, %(end)s, %(claim)s, %(key)s, %(thread)s, %(turn)s, %(caller)s,
        %(wakes_at)s, %(mail)s, CASE WHEN %(scheduled)s THEN NULL ELSE %(me)s END,
        coalesce(%(scheduled)s, false), CASE WHEN %(scheduled)s THEN 1 END,
        {", ".join(f"%({column})s" for column in COPIED)}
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
    SET {", ".join(f"{column} = %({column})s" for column in COPIED)},
        updated = now(), events = greatest(events, %(end)s),
        scheduled = coalesce(%(scheduled)s, scheduled),
        untold = CASE WHEN NOT %(scheduled)s OR %(status)s IN {ENDED} THEN NULL
            WHEN %(scheduled)s AND NOT leased THEN token + mail ELSE untold END,
        crashes = CASE WHEN %(has_moved)s OR %(status)s <> 'running' THEN 0 ELSE crashes END,
        cancel_requested = cancel_requested AND %(status)s NOT IN {ENDED},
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
COUNT_FREE = f"""
SELECT count(*) FROM agentgraph.runs WHERE graph = %(graph)s AND status = 'running' AND {IS_FREE}
"""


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


class PostgresBackend(base.Backend):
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
        return [RunInfo(*row) for row in _Listing(query).rows(connection, self._owner.key)]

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

    def close(self) -> None:
        self._close()


class _Listing(Listing):
    """A `Listing` that steers PostgreSQL's planner."""

    RUNS = "agentgraph.runs"
    PLACEHOLDER = "%({})s"
    AMONG = "= ANY(ARRAY({}))"
    HAS_NO_OWNER = IS_FREE

    def rows(self, connection: Connection, me: int) -> Rows:
        query, where, order = self.query, self.where(), self._order_of_poll()
        if order or query.is_narrow:  # with a value here, a large store would plan each call anew
            page = f"LIMIT {'ALL' if query.limit is None else int(query.limit)}"
        else:  # a rare status and a common one need different plans
            page = f"LIMIT {self.value(query.limit)}"
        page += f" OFFSET {self.value(query.offset)}" if query.offset else ""
        statement = f"{LIST} WHERE {where} ORDER BY {order or self.order()} {page}"
        values = self.values | {"me": me}
        if order:
            return _poll(connection, statement, values)
        # A rare text and a common one need different plans too.
        return fetch(connection, statement, values, plans_anew=bool(query.search))

    def _order_of_poll(self) -> str | None:
        """For a query that workers or servers repeat, an order that only the right index gives.

        Statistics from a time of backlog would otherwise make every poll read the finished runs too.
        """
        query = self.query
        if query.is_next:
            return "id"
        if query.heads:
            return "number"
        if query.is_narrow or query.search:
            return None
        if self.is_for_a_callers_threads:
            return "caller DESC, graph DESC, number DESC"
        if query.due_by is not None:
            return "wakes_at"
        if query.is_free:
            return "created, number"
        return "status DESC, number DESC" if list(query.statuses) == ["running"] else None

    def comparison(self, filter: Filter) -> str:
        if filter.column == "updated":
            return f"updated {filter.operator} to_timestamp({self.value(filter.value)})"
        return super().comparison(filter)

    def is_one_of(self, column: str, values: Collection[str]) -> str:
        return f"{column} = ANY({self.value(list(values))})"

    def has_tags(self) -> str:
        has_tags = f"tags @> {self.value(Jsonb(dict(self.query.tags)))}"
        if self.query.is_last_turn and not self.is_for_a_callers_threads:
            # With a page's limit, the planner would read everyone's runs until it had found enough.
            return f"number = ANY(ARRAY(SELECT run FROM agentgraph.labels WHERE {has_tags}))"
        return has_tags

    def has_words(self) -> str:
        return every(map(self._has_word, sorted(self.query.search, key=len)))  # the cheapest first

    def _has_word(self, word: str) -> str:
        pattern = "%" + re.sub(r"[\\%_]", r"\\\g<0>", word) + "%"
        # Bytes are searched twice as fast as text, which counts where no index can help.
        has = f"textsend(words || outcome) LIKE {self.value(pattern.encode())}"
        if len(word) < SHORTEST_JOINED:
            return has
        # In `coalesce`, or the planner would count the word's rarity twice.
        sure = f"coalesce({has} OR words || outcome ~ {self.value(spaced_out(word))}, false)"
        return f"{INDEXED_TEXT} LIKE {self.value(pattern)} AND {sure}"


def _poll(connection: Connection, statement: str, values: Values) -> Rows:
    """Run a query on the index that gives its order, whatever the planner's statistics say."""
    with connection.transaction():
        connection.execute(
            "SET LOCAL enable_sort = off; SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
        )
        return fetch(connection, statement, values)


def _batch(seq: int, lines: Sequence[bytes], position: Position) -> dict[str, Any]:
    return {"seq": seq, "end": seq + len(lines), "lines": list(lines), **position._asdict()}


def _close(server: Server, owner: Owner) -> None:
    if server.is_ours:
        owner.close()
        server.close()
