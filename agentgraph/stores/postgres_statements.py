"""The SQL of a PostgreSQL store. Each statement is a transaction, and is safe to repeat."""

from agentgraph.stores.base import AT_REST, COLUMNS, ENDED
from agentgraph.stores.postgres_owner import IS_FREE

_ADD_LINES = """
INSERT INTO agentgraph.events
SELECT number, %(seq)s + place - 1, line
FROM run, unnest(%(lines)b::bytea[]) WITH ORDINALITY AS given (line, place)
ON CONFLICT DO NOTHING
"""
# The lock on the turn before makes this and a deletion of its thread wait for each other.
CREATE = f"""
WITH run AS (
    INSERT INTO agentgraph.runs (
        id, graph, status, node, steps, tokens, wakes_at, waits_for, mail, parent, events, owner,
        claim, key, thread, turn, problem, scheduled
    )
    SELECT
        %(id)s, %(graph)s, %(status)s, %(node)s, %(steps)s, %(tokens)s, %(wakes_at)s, %(waits_for)s,
        %(mail)s, %(parent)s, %(end)s, %(me)s, %(claim)s, %(key)s, %(thread)s, %(turn)s,
        %(problem)s, coalesce(%(scheduled)s, false)
    WHERE NOT %(after_turn)s OR EXISTS (
        SELECT FROM agentgraph.runs WHERE thread = %(thread)s AND turn = %(turn)s::bigint - 1
        FOR KEY SHARE
    )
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
APPEND = f"""
WITH run AS (
    UPDATE agentgraph.runs
    SET status = %(status)s, node = %(node)s, steps = %(steps)s, tokens = %(tokens)s,
        updated = now(), events = greatest(events, %(end)s),
        scheduled = coalesce(%(scheduled)s, scheduled),
        crashes = CASE WHEN %(has_moved)s OR %(status)s <> 'running' THEN 0 ELSE crashes END,
        cancel_requested = cancel_requested AND %(status)s NOT IN {ENDED},
        waits_for = %(waits_for)s, problem = %(problem)s,
        wakes_at = CASE WHEN (cancel_requested OR mail > %(mail)s) AND %(status)s IN {AT_REST}
            THEN %(now)s::float8 ELSE %(wakes_at)s::float8 END,
        owner = CASE WHEN %(status)s = 'running' THEN owner END
    WHERE id = %(id)s AND claim = %(claim)s AND owner IS NOT NULL AND events >= %(seq)s
    RETURNING number, cancel_requested
), added AS ({_ADD_LINES}),
labelled AS (
    UPDATE agentgraph.labels SET outcome = %(outcome)s FROM run
    WHERE %(status)s <> 'running' AND labels.run = number AND outcome <> %(outcome)s
)
SELECT cancel_requested FROM run
"""
_CRASHES = f"crashes + (owner IS NOT NULL AND {IS_FREE})::integer"
_TAKE = "UPDATE agentgraph.runs SET owner = %(me)s, claim = %(claim)s, token = token + 1"
CLAIM = f"""
{_TAKE}, leased = false, scheduled = scheduled OR %(for_workers)s
WHERE id = %(id)s AND (claim = %(claim)s OR owner IS NULL)
RETURNING token
"""
LEASE = f"""
{_TAKE}, leased = true, scheduled = true, epoch = %(epoch)s, crashes = {_CRASHES}
WHERE id = %(id)s AND (status = 'running' OR wakes_at <= %(now)s)
    AND (claim = %(claim)s OR epoch < %(epoch)s AND (leased OR owner IS NULL))
RETURNING token
"""
READ = """
SELECT events, line FROM agentgraph.runs LEFT JOIN agentgraph.events
    ON run = number AND seq >= %(start)s AND seq < coalesce(%(stop)s, events)
WHERE id = %(id)s ORDER BY seq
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
# For one transaction: take the index that gives the order, whatever the statistics say.
FOLLOW_THE_INDEX = (
    "SET LOCAL enable_sort = off; SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
)
_WAKE = f"wakes_at = CASE WHEN status IN {AT_REST} THEN least(wakes_at, %(now)s) END"
# A repeat posts the event twice, and its key then shows the second for what it is.
POST = f"""
WITH run AS (
    UPDATE agentgraph.runs SET mail = mail + 1, mail_bytes = mail_bytes + %(bytes)s, {_WAKE}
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
STANDING = "SELECT status, epoch, wakes_at FROM agentgraph.runs WHERE id = %(id)s"
ASKED_TO_CANCEL = "SELECT 1 FROM agentgraph.runs WHERE id = %(id)s AND cancel_requested"
IS_LAST_TURN = "turn = (SELECT max(turn) FROM agentgraph.runs AS r WHERE r.thread = runs.thread)"
