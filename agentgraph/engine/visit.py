"""One visit to one node: attempts on fresh drafts, until one commits or the node fails."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from agentgraph.engine.attempt import Attempt
from agentgraph.engine.context import Context
from agentgraph.engine.retries import with_retries
from agentgraph.engine.signals import Halt
from agentgraph.engine.trail import Trail
from agentgraph.errors import GraphError
from agentgraph.graph.hints import plain
from agentgraph.graph.plan import Plan
from agentgraph.graph.shape import Edge
from agentgraph.journal.events import AttemptFailed
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Scope, Step
from agentgraph.state.patch import Patch
from agentgraph.support.secrets import redact
from agentgraph.support.text import shorten

if TYPE_CHECKING:
    from agentgraph.engine.loop import Execution


class Visit:
    """After `run`, `state` and `patch` hold what the node committed."""

    __slots__ = (
        "_arrived_by",
        "_attempt",
        "_before",
        "_deps",
        "_execution",
        "_node",
        "_plan",
        "_scope",
        "_step",
        "patch",
        "state",
    )

    def __init__(
        self,
        execution: Execution,
        plan: Plan,
        scope: Scope,
        step: Step,
        state: Any,
        deps: Any,
        arrived_by: Exception | None,
    ) -> None:
        self._execution = execution
        self._plan = plan
        self._node = plan.nodes[step.node]
        self._scope = scope
        self._step = step
        self._deps = deps
        self._arrived_by = arrived_by
        self._attempt: Attempt | None = None
        self.state = self._before = state
        self.patch: Patch = []

    async def run(self) -> tuple[Edge, Exception | None]:
        """The edge to take and, for an error edge, its exception."""
        node = self._node
        try:
            if node.options.retry is None:
                label = await self._try()
            else:
                spent = self._step.activity.spent
                label = await with_retries(
                    node.options.retry, self._try, self._retrying, self._execution, spent
                )
        except Exception as error:
            self.state, self.patch = self._before, []
            if edge := node.edge_for_error(error):
                return edge, error
            self._add_failure(error, retrying=False)
            with suppress(AttributeError):  # a frozen exception
                error.add_note(
                    f"in node {self._step.node!r} of run {self._execution.writer.run_id}"
                )
            raise
        if label is not None and type(label) is not str:
            label = plain(label)
        if not (label is None or isinstance(label, str)) or label not in node.edges:
            raise Halt(self._unknown_label(label))
        return node.edges[label], None

    async def _try(self) -> Any:
        drafts, timeout = self._plan.drafts, self._node.options.timeout
        self.state, self.patch = self._before, []
        draft = drafts.draft(self._before)
        if timeout is None:
            label = await self._call(draft)
        else:
            try:
                async with asyncio.timeout(timeout) as deadline:
                    label = await self._call(draft)
            except TimeoutError as error:
                if deadline.expired():
                    error.args = (f"{self._step.node} took longer than its timeout of {timeout} s",)
                raise
        self.state, self.patch = drafts.commit(self._before, self._scope.state, draft)
        return label

    def _call(self, draft: Any) -> Awaitable[Any]:
        node = self._node
        fn = node.options.fn
        if node.takes_context:
            attempt = self._attempt = Attempt(self._execution, self._scope, self._step, self._deps)
            return attempt.run(fn(draft, Context(attempt, self._arrived_by)))
        # A visit that began earlier may have had a ctx then, and asked something.
        step, events = self._step, self._execution.writer.record.events
        if len(events) > step.events and (unread := Trail(step.activity).unread_answer(step.node)):
            raise Halt(unread)
        if node.is_async:
            return fn(draft)  # type: ignore[no-any-return]
        return self._execution.writer.executor.call(partial(fn, draft))

    async def _retrying(self, error: Exception) -> None:
        self._add_failure(error, retrying=True)
        await self._execution.writer.flush()
        self._execution.check()

    def _add_failure(self, error: Exception, retrying: bool) -> None:
        culprits = self._attempt.culprits(error) if self._attempt else []
        self._execution.writer.add(
            AttemptFailed(
                scope=self._scope.number,
                error=Failure.of(error),
                retrying=retrying,
                culprits=culprits,
            )
        )

    def _unknown_label(self, label: Any) -> GraphError:
        if isinstance(label, Coroutine):
            label.close()
            return GraphError(
                f"{self._step.node} returned a coroutine. Await it, in an `async def`."
            )
        return GraphError(
            f"{self._step.node} returned {shorten(redact(repr(label)), 80)}, which has no edge. "
            "A node edits its state in place and returns one of its labels: "
            f"{', '.join(map(repr, self._node.edges))}."
        )
