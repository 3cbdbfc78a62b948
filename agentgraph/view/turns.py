"""The turns of a conversation, each told from its own journal.

A turn builds on the one before it, so they are folded in order, and each is read once.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from agentgraph.errors import StoreError
from agentgraph.journal.fold import Record
from agentgraph.journal.usage import dollars
from agentgraph.stores.base import Backend, Query, RunInfo
from agentgraph.stores.loading import load_in_order
from agentgraph.view.conversation import Json, first_state, is_agent
from agentgraph.view.diagram import Finding
from agentgraph.view.page import read_assets, run_document, talk_tracks, viewer_page
from agentgraph.view.status import Standings, Statuses
from agentgraph.view.wording import duration


class _History(NamedTuple):
    """`previous` is the turn that one goes on from, and it `replaces` those after that.

    `dropped` is the turn that has the messages which this one lacks, and their number.
    """

    previous: str | None = None
    replaces: Sequence[str] = ()
    dropped: tuple[str, int] = ("", 0)


class _Turn(NamedTuple):
    """`made` names its irreversible calls, and `first` is the place of its message.

    `unsent` is how many of the messages that it has were not sent to the model.
    """

    row: Json
    tracks: dict[int, Json] | None = None
    history: _History = _History()
    made: Sequence[str] = ()
    first: int = 0
    unsent: int = 0


class Turns:
    """Reads one conversation, and keeps the turns that are done for the next look."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._done: dict[RunInfo, _Turn] = {}

    def around(self, id: str) -> list[Json]:
        """A row for each turn, the oldest first. Those in the history of run `id` have `tracks`.

        One that was replaced has no text, but says by which turn, and what it did for good.
        """
        turns = self._read(self._listed(id))
        history, place = set[str](), turns[id].history.previous if id in turns else None
        while place in turns and place not in history:
            history.add(place)
            place = turns[place].history.previous
        lost = dict[str, int]()  # how many of the conversation's messages each turn lacks
        for other, turn in turns.items():
            source, count = turn.history.dropped
            lost[other] = lost.get(source, 0) + count
        rows = {other: turn.row | {"number": n} for n, (other, turn) in enumerate(turns.items(), 1)}
        prompts = dict[str, str]()
        for other, turn in turns.items():
            row = rows[other]
            row["number"] = row.pop("turn") or row["number"]
            if other in history and turn.tracks:
                is_trimmed = lost[other] + turn.first < lost[id] + turns[id].unsent
                row |= {"tracks": _with_new_prompts(turn.tracks, prompts), "trimmed": is_trimmed}
            for gone in rows.keys() & turn.history.replaces:
                rows[gone].setdefault("replaced_by", row["number"])
                rows[gone]["made"] = turns[gone].made
                if gone not in history and gone != id:
                    rows[gone]["subject"] = ""
        return list(rows.values())

    def _listed(self, id: str) -> list[RunInfo]:
        """The runs of a thread, or else this one and those that it follows or was forked from."""
        found = self._backend.runs(Query(ids=[id]))
        if found and found[0].thread is not None:
            return self._backend.runs(Query(thread=found[0].thread))[::-1]
        while found and (last := found[-1]).parent and last.thread is None:
            if not (parents := self._backend.runs(Query(ids=[last.parent]))):
                break
            found += parents
        if found and (origin := found[-1]).thread is not None:
            turns = self._backend.runs(Query(thread=origin.thread))
            found += (info for info in turns if (info.turn or 0) < (origin.turn or 0))
        return found[::-1]

    def _read(self, infos: list[RunInfo]) -> dict[str, _Turn]:
        """The turns by their runs' ids. A fork stands in the place of its origin."""
        done, turns = self._done, dict[str, _Turn]()
        records = load_in_order(self._backend, [info.id for info in infos if info not in done])
        for info in infos:
            turns[info.id] = done.get(info) or _turn(next(records), info, turns)
        self._done = {info: turns[info.id] for info in infos if info.status == "done"}
        origins = {info.forked_from for info in infos}
        return {id: turn for id, turn in turns.items() if id not in origins}


def _turn(record: Record, info: RunInfo, earlier: dict[str, _Turn]) -> _Turn:
    top, statuses = record.top, Statuses(record, {info.id: info.standing})
    seconds, cost = statuses.time_at_work, record.bill.cost
    tokens, steps = record.usage.total_tokens, len(top.steps)
    price = "unknown" if cost is None else dollars(cost)
    row = {
        "id": info.id,
        "turn": info.turn,
        "subject": info.subject,
        "badges": statuses.condition.badges,
        "cells": [f"{steps:,}", duration(seconds), f"{tokens:,}", price if tokens else ""],
        "values": [steps, seconds, tokens, float(cost or 0)],
    }
    if not is_agent(top.shape):
        return _Turn(row)
    history = _history(record, earlier)
    return _Turn(
        row,
        talk_tracks(statuses, with_history=history.previous not in earlier),
        history,
        made=list(dict.fromkeys(effect.name for effect in top.binding_effects())),
        first=first_state(top)["first"],
        unsent=top.state.get("window", {}).get("start", 0),
    )


def _history(record: Record, earlier: dict[str, _Turn]) -> _History:
    if thread := record.top.state.get("thread"):
        source, count = thread.get("earlier") or ("", 0)
        return _History(thread["previous"], thread.get("replaces", ()), (source, count))
    # The program may have edited the messages between two runs, or as it made a fork.
    state, parent = first_state(record.top), record.start.parent
    before = record.inherited.state.get("messages")
    if parent and parent.relation == "fork":
        is_kept = before and before[: state["first"]] == state["messages"][: state["first"]]
        return earlier[parent.id].history if is_kept and parent.id in earlier else _History()
    is_kept = before and state["messages"][: len(before)] == before
    return _History(parent.id if parent and is_kept else None)


def _with_new_prompts(tracks: dict[int, Json], prompts: dict[str, str]) -> dict[int, Json]:
    """`tracks` without a system prompt that is still its speaker's latest in `prompts`."""
    talk = []
    for entry in tracks[0]["talk"]:
        if "prompt" in entry:
            if prompts.get(entry["speaker"]) == entry["prompt"]:
                continue
            prompts[entry["speaker"]] = entry["prompt"]
        talk.append(entry)
    return tracks | {0: tracks[0] | {"talk": talk}}


def saved_page(
    record: Record, standings: Standings, backend: Backend | None, finding: Finding | None = None
) -> str:
    """A run's page as one file, with the turns in its history and none that came after it."""
    turns: list[Json] = []
    if backend and is_agent(record.top.shape) and (record.start.turn or record.start.parent):
        with suppress(StoreError):  # a run stays readable once its store is closed
            turns = Turns(backend).around(record.id)
    shown = []
    for turn in turns:
        if "tracks" in turn or turn["id"] == record.id:
            shown.append(turn)
        elif "replaced_by" in turn:
            shown.append(turn | {"subject": ""})
        if turn["id"] == record.id:
            break
    document = run_document(record, standings, finding=finding) | {"turns": shown}
    script = read_assets("agentgraph.view", ["standalone.js"])
    return viewer_page(f"{record.top.shape.name} · run {record.id}", document, script)
