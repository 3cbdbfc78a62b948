"""What a run was asked, what came of it and what went wrong, told from its JSON alone."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from agentgraph.graph.shape import Shape
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question, Scope
from agentgraph.support.text import shorten

_LONGEST_LINE = 300
_MOST_DOUBTS = 20


def input_text(shape: Shape, state: dict[str, Any]) -> str | None:
    """The text that a run was given, if its state declares where that is."""
    if shape.summary is None:
        return None
    value: Any = state
    try:
        for name in shape.summary.input:
            value = value[state[name] if isinstance(value, list) else name]
    except LookupError:
        return ""
    return "".join(leaves(value))


def subject_of(state: dict[str, Any]) -> str:
    """The fields of a state that are not empty, in one line."""
    parts: list[str] = []
    for name, value in state.items():
        if value and len(parts) < 8:
            text = json.dumps(value) if type(value) is bool else " ".join(leaves(value, 100))
            parts += [f"{name}: {text}"] if text else []
    return as_line(", ".join(parts))


def has_no_answer(scope: Scope) -> bool:
    """Whether a run or child came to its end at the limit that its state declares, with no output."""
    state, summary = scope.state, scope.shape.summary
    return (
        scope.current is None
        and summary is not None
        and state.get(summary.output) is None
        and state.get(summary.count, 0) >= state[summary.limit]
    )


def problem_of(record: Record) -> str | None:
    """A run's error, or what is amiss with one that is done."""
    if record.error:
        return str(record.error)
    if record.status != "done":
        return None
    if (summary := record.top.shape.summary) and has_no_answer(record.top):
        return f"It reached {summary.limit}={record.top.state[summary.limit]} with no answer."
    if names := doubts_of(record)[0]:
        return may_have_run(names)
    for (name, _), reason in record.mailbox.rejected.items():
        return f"It passed over the event {name!r}: {reason}."
    return None


def doubts_of(record: Record) -> tuple[str | None, str | None]:
    """The names of the latest irreversible calls that are in doubt, and of those still in flight.

    The second are in doubt too, once nobody is running the run.
    """
    if not record.suspects.in_doubt:
        return None, None
    names: tuple[set[str], set[str]] = set(), set()
    for effect in islice(reversed(record.suspects.in_doubt), _MOST_DOUBTS):
        is_left = effect.status != "started" or record.suspects.started_at(effect.seq)
        names[record.status == "running" and not is_left].add(effect.name)
    in_doubt, in_flight = (as_line(", ".join(sorted(some))) or None for some in names)
    return in_doubt, in_flight


def other_risks_of(record: Record) -> tuple[str | None, str | None]:
    """The names of irreversible calls that failed, and of those that earlier turns left in doubt."""
    failed = {e.name for e in record.suspects.all() if e.is_suspect and e.risk == "failed"}
    kept = record.top.shape.summary and record.top.state.get("doubts")
    earlier = [name for name in kept if type(name) is str] if type(kept) is list else []
    return as_line(", ".join(sorted(failed))) or None, as_line(", ".join(earlier)) or None


def may_have_run(names: str) -> str:
    """What to say of calls that are in doubt."""
    return f"{names} may or may not have taken place."


def waits_of(record: Record) -> str:
    """What a run waits for: `answer`, `clock` and the names of events, then each open race."""
    alone = (q for q in record.waits if not q.races)
    names = [q.event or ("clock" if q.waits_for == "clock" else "answer") for q in alone]
    for waits in open_races(record.waits).values():
        branches = first_of(
            waits, lambda q: q.event or ("a timer" if q.waits_for == "clock" else "an answer")
        )
        names.append(f"the first of: {'; '.join(dict.fromkeys(branches))}")
    return ", ".join(dict.fromkeys(names))


def open_races(waits: Iterable[Question], depth: int = 0) -> dict[tuple[int, str], list[Question]]:
    """The waits that stand in races, by the scope and the key of the race at `depth`."""
    races = defaultdict[tuple[int, str], list[Question]](list)
    for question in waits:
        if len(question.races) > depth:
            races[question.races[depth][:2]].append(question)
    return races


def first_of(
    waits: Sequence[Question], words: Callable[[Question], str], depth: int = 0
) -> list[str]:
    """What each branch of one open race waits for. The race is at `depth` in their `races`."""
    branches = defaultdict[str, list[Question]](list)
    for question in waits:
        branches[question.races[depth][2]].append(question)
    lines = []
    for branch in branches.values():
        parts = [words(question) for question in branch if len(question.races) == depth + 1]
        for race in open_races(branch, depth + 1).values():
            parts.append(f"({' or '.join(first_of(race, words, depth + 1))})")
        lines.append(" and ".join(dict.fromkeys(parts)))
    return lines


def as_line(text: str) -> str:
    """The start of `text` on one line, as every store can keep it."""
    return shorten(" ".join(text[: 2 * _LONGEST_LINE].replace("\0", "").split()), _LONGEST_LINE)


def leaves(value: Any, room: int = 2**62) -> Iterator[str]:
    """The texts and numbers in JSON, until they fill `room` characters. Embedded files are left out."""
    pending = [iter([value])]
    while pending and room > 0:
        item = next(pending[-1], pending)
        if item is pending:
            pending.pop()
        elif type(item) is list or type(item) is dict:
            pending.append(iter(item.values() if type(item) is dict else item))
        elif type(item) in (str, int, float) and not _is_file(text := str(item)):
            yield text[:room]
            room -= len(text) + 1


def _is_file(text: str) -> bool:
    return text.startswith("data:") and ";base64," in text[:100]
