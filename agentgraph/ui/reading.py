"""What the pages show, read from the store. Nothing here changes it or runs the user's code."""

from functools import lru_cache
from typing import Any

from agentgraph.api.run import Store
from agentgraph.errors import StoreError
from agentgraph.journal.events import AnswerRejected, Status
from agentgraph.journal.reading import decode_lines
from agentgraph.journal.steps import Question
from agentgraph.stores.base import Query, RunInfo
from agentgraph.ui.advancing import Advancer
from agentgraph.view.document import run_document

_PAGE_SIZE = 50
_MOST_COUNTED = 100

Json = dict[str, Any]


class Reader:
    """The JSON behind each page."""

    def __init__(self, store: Store, advancer: Advancer) -> None:
        self._store = store
        self._advancer = advancer
        # Pages ask again and again, and a run's `RunInfo` changes whenever the run does.
        self._questions = lru_cache(4 * _PAGE_SIZE)(self._read_questions)

    def waiting(self) -> int:
        """How many runs are paused, up to a hundred."""
        return len(self._store.runs(status="paused", limit=_MOST_COUNTED))

    def runs(self, status: Status | None, graph: str, prefix: str, page: int) -> Json:
        """One page of the runs that match, newest first."""
        found, has_more = self._page(status, graph, prefix, page)
        return {"runs": [_summary(info) for info in found], "more": has_more}

    def inbox(self, page: int) -> Json:
        """The open questions of one page of paused runs."""
        found, has_more = self._page("paused", "", "", page)
        asked, problems = [], []
        for info in found:
            try:
                asked += self._questions(info)
            except StoreError as error:
                problems.append(str(error))
        return {"questions": asked, "problems": problems, "more": has_more}

    def run(self, id: str, seen: int) -> Json:
        """A run and its relatives. Its document comes only if it has more than `seen` events."""
        info = self._store.find(id)
        is_newer = bool(self._store.backend.read(info.id, seen, seen + 1))
        return {
            "summary": _summary(info),
            "document": run_document(self._store.load(info.id).record) if is_newer else None,
            "questions": self._questions(info) if info.status == "paused" else [],
            "offspring": list(map(self._child, self._store.runs(parent=info.id, limit=_PAGE_SIZE))),
            "obstacle": self._advancer.obstacle(info),
        }

    def _page(
        self, status: Status | None, graph: str, prefix: str, page: int
    ) -> tuple[list[RunInfo], bool]:
        statuses = [status] if status else []
        query = Query(
            statuses, graph or None, prefix=prefix, limit=_PAGE_SIZE + 1, offset=page * _PAGE_SIZE
        )
        found = self._store.backend.runs(query)
        return found[:_PAGE_SIZE], len(found) > _PAGE_SIZE

    def _child(self, info: RunInfo) -> Json:
        start, _ = decode_lines(self._store.backend.read(info.id, 0, 1), f"Run {info.id}")
        return _summary(info) | {"step": start.parent and start.parent.step}

    def _read_questions(self, info: RunInfo) -> list[Json]:
        run = self._store.load(info.id)
        rejections = [event for event in run.events if isinstance(event, AnswerRejected)]
        context = {"run": _summary(info), "obstacle": self._advancer.obstacle(info)}
        return [
            context | _question(q) | {"rejections": [r.reason for r in rejections if r.id == q.id]}
            for q in run.questions
        ]


def _summary(info: RunInfo) -> Json:
    fields = (
        "id",
        "graph",
        "node",
        "steps",
        "tokens",
        "created",
        "parent",
        "key",
        "waits_for",
        "wakes_at",
    )
    return {name: getattr(info, name) for name in fields} | {"status": info.standing}


def _question(question: Question) -> Json:
    fields = ("id", "node", "asked_at", "prompt", "about", "schema", "deadline")
    return {name: getattr(question, name) for name in fields}
