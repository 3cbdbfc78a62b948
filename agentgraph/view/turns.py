"""The turns of a conversation, each told from its own journal.

A turn builds on the one before it, so they are folded in order, and each is read once.
"""

from contextlib import suppress
from dataclasses import dataclass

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


@dataclass(frozen=True, slots=True)
class _Turn:
    """`previous` is the turn whose history it goes on from, and `first` the place of its message.

    `dropped` is the turn that has the messages which this one lacks, and their number. `unsent` is
    how many of those that it has were not sent to the model. `made` names its irreversible calls.
    """

    row: Json
    tracks: dict[int, Json] | None
    previous: str | None
    replaces: list[str]
    made: list[str]
    first: int
    dropped: tuple[str, int]
    unsent: int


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
        history, place = set[str](), turns[id].previous if id in turns else None
        while place in turns and place not in history:
            history.add(place)
            place = turns[place].previous
        lost = dict[str, int]()  # how many of the conversation's messages each turn lacks
        for other, turn in turns.items():
            lost[other] = lost.get(turn.dropped[0], 0) + turn.dropped[1]
        rows = {other: turn.row | {"number": n} for n, (other, turn) in enumerate(turns.items(), 1)}
        prompts = dict[str, str]()
        for other, turn in turns.items():
            row = rows[other]
            row["number"] = row.pop("turn") or row["number"]
            if other in history and turn.tracks:
                is_trimmed = lost[other] + turn.first < lost[id] + turns[id].unsent
                row |= {"tracks": _with_new_prompts(turn.tracks, prompts), "trimmed": is_trimmed}
            for gone in rows.keys() & turn.replaces:
                rows[gone].setdefault("replaced_by", row["number"])
                rows[gone]["made"] = turns[gone].made
                if gone not in history and gone != id:
                    rows[gone]["subject"] = ""
        return list(rows.values())

    def _listed(self, id: str) -> list[RunInfo]:
        """The runs of a thread, or else this one and those that it follows."""
        found = self._backend.runs(Query(ids=[id]))
        if found and found[0].thread is not None:
            return self._backend.runs(Query(thread=found[0].thread))[::-1]
        while found and (last := found[-1]).parent and not last.forked_from:
            if not (parents := self._backend.runs(Query(ids=[last.parent]))):
                break
            found += parents
        return found[::-1]

    def _read(self, infos: list[RunInfo]) -> dict[str, _Turn]:
        done, ids = self._done, {info.id for info in infos}
        records = load_in_order(self._backend, [info.id for info in infos if info not in done])
        turns = {info: done.get(info) or _turn(next(records), info, ids) for info in infos}
        self._done = {info: turn for info, turn in turns.items() if info.status == "done"}
        return {info.id: turn for info, turn in turns.items()}


def _turn(record: Record, info: RunInfo, known: set[str]) -> _Turn:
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
        return _Turn(row, None, None, [], [], 0, ("", 0), 0)
    state = first_state(top)
    if thread := top.state.get("thread"):
        previous = thread["previous"]
    else:  # the program may have edited the history between two runs
        before = record.inherited.state.get("messages")
        previous = info.parent if before and state["messages"][: len(before)] == before else None
    thread = thread or {}
    source, count = thread.get("earlier") or ("", 0)
    return _Turn(
        row,
        talk_tracks(statuses, with_history=previous not in known),
        previous,
        thread.get("replaces", []),
        list(dict.fromkeys(effect.name for effect in top.binding_effects())),
        state["first"],
        (source, count),
        top.state.get("window", {}).get("start", 0),
    )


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
