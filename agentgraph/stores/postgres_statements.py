"""The SQL of a PostgreSQL store. Each statement is a transaction, and is safe to repeat."""

from agentgraph.stores.postgres_owner import IS_FREE

_ADD_LINES = """
INSERT INTO agentgraph.events
SELECT number, %(seq)s + place - 1, line
FROM run, unnest(%(lines)b::bytea[]) WITH ORDINALITY AS given (line, place)
ON CONFLICT DO NOTHING
"""
CREATE = f"""
WITH run AS (
    INSERT INTO agentgraph.runs (
        id, graph, status, node, steps, tokens, wakes_at, waits_for, mail, parent, events, owner,
        claim, key, thread, turn, problem
    )
    VALUES (
        %(id)s, %(graph)s, %(status)s, %(node)s, %(steps)s, %(tokens)s, %(wakes_at)s, %(waits_for)s,
        %(mail)s, %(parent)s, %(end)s, %(me)s, %(claim)s, %(key)s, %(thread)s, %(turn)s,
        %(problem)s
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
        scheduled = leased OR scheduled AND %(status)s = 'running',
        waits_for = %(waits_for)s, problem = %(problem)s,
        wakes_at = CASE WHEN mail > %(mail)s AND %(status)s IN ('paused', 'waiting')
            THEN %(now)s::float8 ELSE %(wakes_at)s::float8 END,
        owner = CASE WHEN %(status)s = 'running' THEN owner END
    WHERE id = %(id)s AND token = %(token)s AND owner IS NOT NULL AND events >= %(seq)s
    RETURNING number, cancel_requested
), added AS ({_ADD_LINES}),
labelled AS (
    UPDATE agentgraph.labels SET outcome = %(outcome)s FROM run
    WHERE %(status)s <> 'running' AND labels.run = number AND outcome <> %(outcome)s
)
SELECT cancel_requested FROM run
"""
_TAKE = "UPDATE agentgraph.runs SET owner = %(me)s, claim = %(claim)s, token = token + 1"
CLAIM = f"""
{_TAKE}, leased = false, scheduled = false, cancel_requested = false
WHERE id = %(id)s AND (claim = %(claim)s OR {IS_FREE})
RETURNING token
"""
# A request to cancel stays, since it may have been made of a worker that died before it saw it.
LEASE = f"""
{_TAKE}, leased = true, scheduled = true, epoch = %(epoch)s
WHERE id = %(id)s AND (status = 'running' OR wakes_at <= %(now)s)
    AND (claim = %(claim)s OR epoch < %(epoch)s AND (leased OR {IS_FREE}))
RETURNING token
"""
READ = """
SELECT events, line FROM agentgraph.runs LEFT JOIN agentgraph.events
    ON run = number AND seq >= %(start)s AND seq < coalesce(%(stop)s, events)
WHERE id = %(id)s ORDER BY seq
"""
LIST = f"""
SELECT id, graph, status, node, steps, tokens, date_part('epoch', created),
    date_part('epoch', updated), parent, target, NOT {IS_FREE}, scheduled,
    wakes_at, waits_for, key, thread, turn, coalesce(tags, '{{}}'),
    coalesce(subject, ''), forked_from, problem
FROM agentgraph.runs LEFT JOIN agentgraph.labels ON run = number
"""
# A repeat posts the event twice, and its key then shows the second for what it is.
POST = """
WITH run AS (
    UPDATE agentgraph.runs
    SET mail = mail + 1,
        wakes_at = CASE WHEN status IN ('paused', 'waiting') THEN least(wakes_at, %(now)s) END
    WHERE id = %(id)s AND status <> 'done'
    RETURNING number, mail
)
INSERT INTO agentgraph.mail SELECT number, mail, %(line)b FROM run RETURNING 1
"""
MAIL = """
SELECT line FROM agentgraph.mail JOIN agentgraph.runs ON run = runs.number
WHERE id = %(id)s AND mail.number > %(after)s ORDER BY mail.number
"""
DELETE = f"""
DELETE FROM agentgraph.runs WHERE id = %(id)s AND {IS_FREE}
    AND NOT EXISTS (SELECT FROM agentgraph.runs WHERE parent = %(id)s)
"""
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
