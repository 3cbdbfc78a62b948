"""What the pages show, read from the store. Nothing here changes it or runs the user's code."""

import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from agentgraph.api.store import Store
from agentgraph.errors import StoreError
from agentgraph.journal import events as ev
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question
from agentgraph.stores.base import Backend, Query, RunInfo
from agentgraph.stores.live_status import Standing, runs_standing
from agentgraph.stores.loading import load_record, read_events, refreshed
from agentgraph.stores.search import search_words, searchable
from agentgraph.targets.actions import Answer, Fork, arguments_schema, recovery_of, repeats_of
from agentgraph.ui.actions import Actor, Wake
from agentgraph.view.conversation import is_approval, refusal_after
from agentgraph.view.page import overdue_waits, run_document
from agentgraph.view.status import (
    Standings,
    condition_of,
    is_overdue,
    listed_wait,
    question_state,
    race_lines,
    shown_status,
    shown_tags,
    standings_of,
)
from agentgraph.view.turns import Turns, saved_page

_PAGE_SIZE = 50
_MOST_COUNTED = 100
_MOST_KEPT = 8
_CARD = ("id", "node", "asked_at", "prompt", "about", "schema", "deadline", "waits_for", "event")
_SUMMARY = (
    *("id", "graph", "node", "steps", "tokens", "created", "updated", "parent"),
    *("wakes_at", "key", "thread", "turn", "subject", "forked_from"),
)

Json = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**40)]
Text = Annotated[str, Field(max_length=1000, pattern=r"^[^\x00]*$")]
_Watched = Annotated[
    list[Text], BeforeValidator(str.split)
]  # the cards on screen, as `run.question`


class ListQuery(BaseModel):
    """One page of the runs that match. `graph` is any part of a name."""

    status: Standing | Literal["", "doubt"] = ""
    graph: Text = ""
    search: Text = ""
    thread: Text = ""
    page: Count = 0
    watch: _Watched = []


class RunId(BaseModel):
    """A run's id, its start, a key, or "last"."""

    id: str


class RunQuery(RunId):
    """What the browser has of a run: how many events it has `seen`, and parts of its document."""

    seen: Count = 0
    layout: Count = 0
    status: str = ""
    overdue: Count = 0
    watch: _Watched = []


class ForkQuery(RunId):
    """A fork that would begin `at` a step."""

    at: int


class Reader:
    """The JSON behind each page."""

    def __init__(self, store: Store, actor: Actor) -> None:
        self._store = store
        self._actor = actor
        self._records = _RecordCache(store.backend)
        # Pages ask again and again, and a run's `RunInfo` changes whenever the run does.
        self._kept_cards = lru_cache(10 * _PAGE_SIZE)(self._read_cards)
        self._turns = lru_cache(_MOST_KEPT)(lambda _: Turns(store.backend))

    def waiting(self) -> int:
        """How many runs have a question that can still be answered, up to a hundred."""
        paused = self._store.runs(status="paused", limit=2 * _MOST_COUNTED)  # some may have expired
        return min(sum(map(self._is_asking, paused)), _MOST_COUNTED)

    def _is_asking(self, info: RunInfo) -> bool:
        if is_overdue(info):
            with suppress(StoreError):
                cards = self._cards(info, frozenset())
                return any(card["state"] == "open" and not card["event"] for card in cards)
        return True

    def runs(self, query: ListQuery) -> Json:
        """One page of runs, newest first."""
        found, has_more = self._page(query, query.status)
        words = search_words(query.search)
        return {"runs": self._summaries(found), "more": has_more, "words": words}

    def inbox(self, query: ListQuery) -> Json:
        """The open questions of one page of paused runs, and those that the browser watches."""
        found, has_more = self._page(query, "paused")
        infos, watched = {info.id: info for info in found}, _by_run(query.watch)
        cards, problems = list[Json](), []
        for id in infos | watched:
            own = frozenset(watched.get(id, ()))
            try:
                of_run = self._cards(infos.get(id) or self._store.info(id), own)
                cards += (c for c in of_run if c["id"] in own or (id in infos and not c["event"]))
            except StoreError as error:
                if id in self._store:  # and so damaged, not deleted
                    problems.append(str(error))
        return {"questions": cards, "problems": problems, "more": has_more}

    def run(self, query: RunQuery) -> Json:
        """A run's page. Its `document` has only what is new to the browser."""
        info = self._store.find(query.id)
        obstacle = partial(self._actor.obstacle, info=info)
        standings = standings_of([info], self._store.backend)
        offspring = self._store.runs(parent=info.id, limit=_PAGE_SIZE)
        with self._records.latest(info) as record:
            status, document = shown_status(record, standings), None
            now = len(record.events), status, overdue_waits(record)
            if now != (query.seen, query.status, query.overdue):
                document = run_document(record, standings, query.seen, query.layout)
            recovery = recovery_of(record, status)
            return {
                "summary": _summary(info, standings),
                "document": document,
                "questions": self._cards_of(record, info, _by_run(query.watch).get(info.id, ())),
                "recovery": recovery and recovery._asdict(),
                "waking": is_overdue(info) and {"obstacle": obstacle(Wake)},
                "is_finished": record.is_finished,
                "offspring": list(map(self._with_step, self._summaries(offspring))),
                "obstacles": {"going_on": obstacle(Answer), "forking": obstacle(Fork)},
            }

    def saved(self, id: str) -> str:
        """A run's page as one file."""
        info, backend = self._store.find(id), self._store.backend
        return saved_page(self._store.load(info.id).record, standings_of([info], backend), backend)

    def repeats(self, query: ForkQuery) -> Json:
        """Where a fork begins, and the irreversible calls that it may repeat."""
        with self._records.latest(self._store.find(query.id)) as record:
            return repeats_of(record, query.at)._asdict()

    def past(self, query: RunId) -> Json:
        """The turns of a run's conversation."""
        info = self._store.find(query.id)
        return {"turns": self._turns(info.thread or info.id).around(info.id)}

    def _page(self, asked: ListQuery, status: str) -> tuple[list[RunInfo], bool]:
        """The runs of a page, and whether there are more. Those whose id is searched for come first."""
        backend, part = self._store.backend, searchable(asked.graph.strip())
        wanted = [status] if status else []
        graphs = [name for name in backend.graphs() if part in searchable(name)] if part else []
        if part and not graphs:
            return [], False
        thread, offset = asked.thread or None, asked.page * _PAGE_SIZE
        query = Query(graphs=graphs, thread=thread, limit=_PAGE_SIZE + 1, offset=offset)
        found = runs_standing(backend, wanted, replace(query, search=search_words(asked.search)))
        named = []
        if not asked.page and re.fullmatch("[0-9a-f]{6,16}", text := asked.search.strip().lower()):
            named = runs_standing(backend, wanted, replace(query, prefix=text))
        shown = {info.id: info for info in (*named, *found[:_PAGE_SIZE])}
        return list(shown.values()), len(found) > _PAGE_SIZE

    def _summaries(self, infos: list[RunInfo]) -> list[Json]:
        standings = standings_of(infos, self._store.backend)
        return [_summary(info, standings) for info in infos]

    def _with_step(self, summary: Json) -> Json:
        """A run's summary, with the `step` of its parent that it was forked from."""
        (start,) = read_events(self._store.backend, summary["id"], 0, 1)
        assert isinstance(start, ev.RunStarted)
        return summary | {"step": start.parent and start.parent.step}

    def _cards(self, info: RunInfo, watched: frozenset[str]) -> list[Json]:
        """A run's cards, which are read anew when it changes or a deadline passes."""
        deadlines = [card["deadline"] for card in self._kept_cards(info, watched, 0)]
        passed = sum(at is not None and at <= time.time() for at in (info.wakes_at, *deadlines))
        return self._kept_cards(info, watched, passed)

    def _read_cards(self, info: RunInfo, watched: frozenset[str], passed: int) -> list[Json]:
        """`passed`, the number of its deadlines that have passed, is only a part of the cache's key."""
        return self._cards_of(self._store.load(info.id).record, info, watched)

    def _cards_of(self, record: Record, info: RunInfo, watched: Collection[str]) -> list[Json]:
        (summary,) = self._summaries([info])
        context = {"run": summary, "obstacle": self._actor.obstacle(Answer, info)}
        ids = dict.fromkeys([*record.waiting, *watched])
        return [context | question for question in _questions_json(record, ids)] if ids else []


def _by_run(watched: list[str]) -> dict[str, list[str]]:
    """The ids of watched questions, by their runs' ids."""
    questions: dict[str, list[str]] = {}
    for run, _, question in (name.partition(".") for name in watched):
        questions.setdefault(run, []).append(question)
    return questions


def _summary(info: RunInfo, standings: Standings) -> Json:
    condition = condition_of(info, standings)
    return {name: getattr(info, name) for name in _SUMMARY} | {
        "status": info.standing,
        "badges": condition.badges,
        "problem": "; ".join(condition.problems) or None,
        "waits": listed_wait(info),
        "tags": shown_tags(info.tags),
    }


class _RecordCache:
    """The records of the last few runs that pages watched, so that a look reads only new events."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._kept: dict[str, Record] = {}

    @contextmanager
    def latest(self, info: RunInfo) -> Iterator[Record]:
        """The run as it is stored now. It is the caller's alone until the block ends."""
        with self._lock:
            kept = self._kept.pop(info.id, None)
        record = refreshed(self._backend, kept) if kept else load_record(self._backend, info.id)
        yield record
        with self._lock:
            self._kept[info.id] = record
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]


def _questions_json(record: Record, ids: Iterable[str]) -> Iterator[Json]:
    """The cards of these questions, but not of timers. `refusals` say why answers were rejected."""
    refusals, troubles = _refusals(record), _troubles(record)
    races = race_lines(record)
    for id in ids:
        if (question := record.questions.get(id)) is None or question.waits_for == "clock":
            continue
        state, answered_at = question_state(record, question), question.answered_at
        own = refusals.get(("event", question.event) if question.event else ("answer", id), ())
        since = (text for at, text in troubles if answered_at and at >= answered_at)
        stopped = refusal_after(record, question)
        trouble = f"{stopped.name} did not run: {stopped.reason}" if stopped else next(since, None)
        yield {name: getattr(question, name) for name in _CARD} | {
            "state": state,
            "doubt": _doubt_card(question) if question.in_doubt is not None else None,
            "approval": is_approval(question),
            "race": races.get(question.races[0][:2]) if question.races else None,
            "answer": question.answer,
            "answered_by": question.answered_by,
            "refusals": [reason for seq, reason in own if seq >= question.seq],
            "trouble": trouble,
            "arguments_schema": arguments_schema(record, question) if state == "open" else None,
        }


def _doubt_card(question: Question) -> Json:
    """The words for a call that is held up: what is asked, whose arguments are shown, the buttons."""
    about = question.about
    story, _, choices = question.prompt.rpartition(' Answer "retry"')
    call, accept, retry = "The earlier call", "Go on with this result", "Run it again"
    if "new_keys" in about:  # a result would be taken for that of the new call
        retry = "Run it with a new key"
    elif "passed_over" in about or "earlier_run" in about:
        call, retry = "The new call", "Run it"
    elif "child" in about:
        call = "The new call"
    elif "result" not in about:
        what = "failed, but may" if "error" in about else "may or may not"
        story = (
            f"The call of {about['effect']} {what} have taken place. "
            "Find out, then say what happened."
        )
        accept, retry = "It happened, with this result", "It did not, so try again"
    advice = choices.partition('or "fail".')[2].strip()
    return {"asked": story, "call": call, "accept": accept, "retry": retry, "advice": advice}


def _refusals(record: Record) -> dict[tuple[str, str], list[tuple[int, str]]]:
    """Where and why something was turned down, by its question's id or its event's name."""
    found: dict[tuple[str, str], list[tuple[int, str]]] = {}
    names: dict[int, str] = {}
    for event in record.events:
        if isinstance(event, ev.EventReceived):
            names[event.number] = event.name
        elif isinstance(event, ev.EventRejected):
            found.setdefault(("event", names[event.number]), []).append((event.seq, event.reason))
        elif isinstance(event, ev.AnswerRejected):
            found.setdefault(("answer", event.id), []).append((event.seq, event.reason))
    return found


def _troubles(record: Record) -> list[tuple[float, str]]:
    """The errors that the run got past, as an agent does a tool's, with their times."""
    found = []
    for event in record.events:
        if isinstance(event, ev.EffectFailed) and event.error and not event.retrying:
            found.append((event.at, f"{event.key} raised {event.error}"))
        elif isinstance(event, ev.StepFinished) and event.error:
            found.append((event.at, f"{event.node} raised {event.error}"))
    return found
