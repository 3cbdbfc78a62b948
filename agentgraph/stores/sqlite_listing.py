"""A `Query` as SQLite's SQL, and its rows as `RunInfo`."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from agentgraph.stores.base import Query, RunInfo

_COLUMNS = """
id, graph, status, node, steps, tokens, created, updated, parent, target, owner, scheduled,
wakes_at, waits_for, key, thread, turn,
(SELECT json_group_object(name, value) FROM tags WHERE run = number),
(SELECT json_array(subject, forked_from) FROM words WHERE run = number), problem
"""
_HAS_WORDS = "(SELECT instr(words, ?) OR instr(outcome, ?) FROM words WHERE run = number)"
_ANY_THAT_BEGINS_SO = """trigrams MATCH (
    SELECT coalesce(group_concat('"' || replace(term, '"', '""') || '"', ' OR '), '""')
    FROM known_trigrams WHERE term BETWEEN ? AND ?
)"""
_MOST_TRIGRAMS = 64


def listing(query: Query) -> tuple[str, list[object]]:
    """The statement and its values."""
    source, order, conditions = "runs", query.order, _conditions(query)
    is_narrow = query.prefix or query.key or query.thread or query.parent
    is_one_letter = len(query.search) == 1 and query.search.isascii()  # likely in the first rows
    if query.search and not is_one_letter and order == "number DESC" and not is_narrow:
        # The index gives candidates newest first, so a page ends the search.
        source, order = "trigrams CROSS JOIN runs ON number = trigrams.rowid", "trigrams.rowid DESC"
        conditions.append(_candidates(query.search))
    where = " AND ".join(sql for sql, _ in conditions) or "TRUE"
    values = [value for _, group in conditions for value in group]
    return (
        f"SELECT {_COLUMNS} FROM {source} WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?",
        [*values, -1 if query.limit is None else query.limit, query.offset],
    )


def _conditions(query: Query) -> list[tuple[str, Sequence[object]]]:
    # The plus keeps SQLite from walking all of a graph's runs where a better index applies.
    is_broad = query.due_by is not None or not (
        query.statuses or query.prefix or query.key or query.thread or query.tags or query.parent
    )
    graph = "graph" if is_broad else "+graph"
    given = {
        f"{graph} = ?": query.graph,
        "parent = ?": query.parent,
        "key = ?": query.key,
        "thread = ?": query.thread,
        "wakes_at <= ?": query.due_by,
        "updated < ?": query.updated_before,
    }
    conditions: list[tuple[str, Sequence[object]]] = [
        (sql, [value]) for sql, value in given.items() if value is not None
    ]
    for column, names in (("status", query.statuses), (graph, query.graphs)):
        if names:
            conditions.append((f"{column} IN ({', '.join('?' * len(names))})", names))
    if query.prefix:
        conditions.append(("id BETWEEN ? AND ?", [query.prefix, query.prefix + "\U0010ffff"]))
    tagged = "number IN (SELECT run FROM tags WHERE name = ? AND value = ?)"
    conditions += ((tagged, tag) for tag in query.tags.items())
    if query.is_last_turn:
        last = "turn = (SELECT max(turn) FROM runs AS r WHERE r.thread = runs.thread)"
        conditions.append((last, []))
    if query.is_free:
        conditions.append(("NOT is_owned(id, owner)", []))
    if query.search:
        conditions.append((_HAS_WORDS, [query.search] * 2))
    return conditions


def _candidates(text: str) -> tuple[str, Sequence[object]]:
    if len(text) < 3:
        return _ANY_THAT_BEGINS_SO, [text, text + "\U0010ffff"]
    trigrams = list(dict.fromkeys(text[i : i + 3] for i in range(len(text) - 2)))
    spread = trigrams[:: len(trigrams) // _MOST_TRIGRAMS + 1]
    return "trigrams MATCH ?", [" ".join('"' + t.replace('"', '""') + '"' for t in spread)]


def info_of(row: Sequence[Any], is_owned: Callable[[str, str | None], bool]) -> RunInfo:
    """A row of `listing`."""
    owner, scheduled, *place, tags, labels, problem = row[10:]
    fields: list[Any] = [*row[:10], is_owned(row[0], owner), bool(scheduled), *place]
    fields += (json.loads(tags), *json.loads(labels or '["", null]'), problem)
    return RunInfo(*fields)
