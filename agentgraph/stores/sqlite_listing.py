"""A `Query` as SQLite's SQL, and its rows as `RunInfo`."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from agentgraph.stores.base import COLUMNS, Filter, Query, RunInfo

_COMPUTED = {
    "owned": "owner",
    "tags": "(SELECT json_group_object(name, value) FROM tags WHERE run = number)",
    "subject": "coalesce((SELECT subject FROM words WHERE run = number), '')",
    "forked_from": "(SELECT forked_from FROM words WHERE run = number)",
}
_COLUMNS = ", ".join(_COMPUTED.get(column, column) for column in COLUMNS)
_HAS_WORDS = "(SELECT instr(words, ?) OR instr(outcome, ?) FROM words WHERE run = number)"
_ANY_THAT_BEGINS_SO = """trigrams MATCH (
    SELECT coalesce(group_concat('"' || replace(term, '"', '""') || '"', ' OR '), '""')
    FROM known_trigrams WHERE term BETWEEN ? AND ?
)"""
_MOST_TRIGRAMS = 64


def listing(query: Query) -> tuple[str, list[object]]:
    """The statement and its values."""
    source, order, conditions = "runs", query.order, _conditions(query)
    is_one_letter = len(query.search) == 1 and query.search.isascii()  # likely in the first rows
    if query.search and not is_one_letter and order == "number DESC" and not query.is_narrow:
        # The index gives candidates newest first, so a page ends the search.
        source, order = "trigrams CROSS JOIN runs ON number = trigrams.rowid", "trigrams.rowid DESC"
        conditions.append(_candidates(query.search))
    elif query.is_free:
        source = "runs INDEXED BY runs_running"
    where = " AND ".join(sql for sql, _ in conditions) or "TRUE"
    values = [value for _, group in conditions for value in group]
    return (
        f"SELECT {_COLUMNS} FROM {source} WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?",
        [*values, -1 if query.limit is None else query.limit, query.offset],
    )


def _conditions(query: Query) -> list[tuple[str, Sequence[object]]]:
    conditions = [_comparison(filter, query) for filter in query.filters]
    tagged = "number IN (SELECT run FROM tags WHERE name = ? AND value = ?)"
    conditions += ((tagged, tag) for tag in query.tags.items())
    if query.is_last_turn:
        last = "turn = (SELECT max(turn) FROM runs AS r WHERE r.thread = runs.thread)"
        conditions.append((last, []))
    if query.is_free:
        conditions.append(("status = 'running' AND NOT is_owned(id, owner)", []))
    if query.search:
        conditions.append((_HAS_WORDS, [query.search] * 2))
    return conditions


def _comparison(filter: Filter, query: Query) -> tuple[str, Sequence[object]]:
    column, operator, value = filter
    has_better_index = query.statuses or query.tags or query.is_narrow
    if column == "graph" and has_better_index and query.due_by is None and not query.is_free:
        column = "+graph"  # which keeps SQLite from walking all of the graph's runs
    if operator != "in":
        return f"{column} {operator} ?", [value]
    if column in ("id", "parent"):  # there may be more than a statement can have values
        return f"{column} IN (SELECT value FROM json_each(?))", [json.dumps(list(value))]
    return f"{column} IN ({', '.join('?' * len(value))})", value


def _candidates(text: str) -> tuple[str, Sequence[object]]:
    if len(text) < 3:
        return _ANY_THAT_BEGINS_SO, [text, text + "\U0010ffff"]
    trigrams = list(dict.fromkeys(text[i : i + 3] for i in range(len(text) - 2)))
    spread = trigrams[:: len(trigrams) // _MOST_TRIGRAMS + 1]
    return "trigrams MATCH ?", [" ".join('"' + t.replace('"', '""') + '"' for t in spread)]


def info_of(row: Sequence[Any], is_owned: Callable[[str, str | None], bool]) -> RunInfo:
    """A row of `listing`."""
    values = dict(zip(COLUMNS, row, strict=True))
    owner = values["owned"]
    values["owned"] = is_owned(values["id"], owner)
    values["crashes"] += owner is not None and not values["owned"]
    values["scheduled"], values["tags"] = bool(values["scheduled"]), json.loads(values["tags"])
    return RunInfo(**values)
