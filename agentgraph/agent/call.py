"""One call of an agent's verb: its options in, the graph's arguments out, the run absorbed."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, Self

from agentgraph.agent.checks import (
    attachments,
    check_bound_members,
    check_ceilings,
    check_history,
    check_names,
    check_options,
    check_prices,
    check_thread,
    check_thread_options,
    checked_store,
    makeup,
)
from agentgraph.agent.conversation import OF_A_THREAD, Conversation
from agentgraph.agent.deps import AgentDeps, inherited
from agentgraph.agent.display import Display, Update
from agentgraph.agent.equipping import equip, fits
from agentgraph.agent.handoffs import AgentGraph
from agentgraph.agent.history_repair import closed_state
from agentgraph.agent.limits import limits_below
from agentgraph.agent.options import RunOptions
from agentgraph.agent.output import TEXT, AgentRun
from agentgraph.agent.settings import AgentSettings
from agentgraph.agent.state import AgentState, Thread
from agentgraph.agent.threads import next_turn
from agentgraph.api.graph import Graph
from agentgraph.api.run import Run, RunRef
from agentgraph.api.streams import AsyncStream, Stream
from agentgraph.engine.context import Context
from agentgraph.errors import ConflictError, GraphError, StepLimitError, StoreError
from agentgraph.models import Document, Image, Message, Model
from agentgraph.stores.base import RunInfo
from agentgraph.support.functions import checked_listeners, tell
from agentgraph.support.makers import Maker, fingerprint
from agentgraph.tools.workspace import Meanwhile, join, split


class Call:
    """Checks the options as it is made. As a context, it hands even a failed run to the conversation.

    `deps` lack the caller's own, which `graph` adds. A run that `is_queued` gets a worker's.
    """

    def __init__(
        self,
        agent: AgentSettings,
        options: Mapping[str, Any],
        kind: type = RunOptions,
        *,
        is_queued: bool = False,
    ) -> None:
        check_names(options, kind)
        self._agent = agent
        self._is_queued = is_queued
        self._given = given = {name: value for name, value in options.items() if value is not None}
        self._store = checked_store(given.get("store", agent.store))
        self._thread_store = self._store or agent.thread_store
        self.deps = equip(agent, given)
        self._unbound = agent.unbound
        self._limit = given.get("max_iterations", agent.max_iterations)
        self._choice = given.get("tool_choice", "auto")
        mode = given.get("display", agent.display)
        check_options(self.deps.tools, self._choice, self._limit, mode)
        check_thread_options(given)
        check_ceilings(agent)
        self._display = Display(agent.labels) if mode == "detailed" else None
        self._listeners = checked_listeners(self._display, given.get("on_event"))
        self._history: list[Message] | None = None  # that a run of the agent's own begins with
        self._turn = 0
        self._follows: RunInfo | None = None  # the thread's last turn, when it was read
        self._passed: dict[str, Any] = {
            n: given[n] for n in ("key", "tags", "pause_before") if n in given
        }
        # By this a message is known again when it tries for another turn, or is sent anew with its key.
        self._token = (
            sha256(ascii(given.get("key") or os.urandom(8)).encode()).hexdigest()[:16]
            if "thread" in given
            else ""
        )
        self._run: AgentRun | None = None
        self._stream: Stream[Run[AgentState]] | AsyncStream[Run[AgentState]] | None = None

    def graph(self, *, is_read: bool = False) -> AgentGraph:
        """The graph, bound to its deps. If it `is_read`, only a prompt needs the caller's."""
        return self._unbound.bind(self._with_given(self.deps, None, is_read))

    def _with_given(self, deps: AgentDeps, shared: Any, is_read: bool = False) -> Any:
        agent = self._agent
        given = next(
            (d for d in (self._given.get("deps"), agent.bound_deps, shared) if d is not None),
            None,
        )
        if given is not None:
            check_bound_members(agent, given)
        if given is not None and given is agent.bound_deps:
            deps = replace(deps, bound_type=agent.deps_type or object)
        if isinstance(given, Maker) and not (is_read and not deps.make_prompt):
            return replace(given, template=deps)
        if given is not None:
            return deps.with_given(given)
        if agent.deps_type is None or (is_read and not deps.make_prompt):
            return deps
        name = getattr(agent.deps_type, "__name__", agent.deps_type)
        raise GraphError(
            f"The agent {agent.name} needs deps. Pass deps={name}(...), or use agent.bind({name}(...))."
        )

    @property
    def _callers_deps(self) -> Any:
        return self._given.get("deps", self._agent.bound_deps)

    def _whose(self, tags: Mapping[str, str] | None) -> Any:
        """What stands for the user of a conversation: the deps, or the tags that they are made of."""
        deps, known = self._callers_deps, self._agent.conversation.deps
        if not isinstance(deps, Maker):
            return deps
        if tags is None and isinstance(known, Maker):  # a stored run keeps those that it has
            tags = known.template
        return replace(deps, template=dict(tags or {}))

    def _check_deps(self, tags: Mapping[str, str] | None, with_secrets: bool = True) -> None:
        whose = self._whose(tags)
        if not self._agent.conversation.is_for(whose, with_secrets):
            what = "tags, of which its deps are made" if isinstance(whose, Maker) else "deps"
            raise ConflictError(
                f"The agent {self._agent.name} is in a conversation with other {what}, which this "
                "run would read. Give each user a thread=, or an agent of their own with "
                "agent.bind(deps)."
            )

    def _deps_marks(self) -> tuple[str, ...]:
        """Hashes of which two turns share one if their deps are the same, given the same tags."""
        deps = self._callers_deps
        if deps is None:
            return ()
        if self._is_queued:
            return ("workers",)
        # The second holds for the very same object, whatever its tools have since changed in it.
        return fingerprint(deps), fingerprint(deps, by_identity=True)

    def starting(self, query: str) -> dict[str, Any]:
        """The arguments of the graph's `run`."""
        is_first_try = not self._turn
        check_prices(self._agent, self.deps.tools.values(), self.deps.model, self.deps.limits)
        options = (
            self._in_thread(query) if "thread" in self._given else self._in_conversation(query)
        )
        if self._display and is_first_try:
            self._display.show(Update("query", query))
        max_steps = max(Graph.DEFAULT_MAX_STEPS, self._limit * len(self._unbound.shape.nodes) + 1)
        return {**options, **self._passed, "max_steps": max_steps, "on_event": self._listener}

    async def astarting(self, query: str) -> dict[str, Any]:
        """`starting`, off the event loop if it reads an earlier run from a disk."""
        store, reads = self._store, "thread" in self._given or self._agent.messages
        if "after" in self._given or (store and store.durable and reads):
            return await asyncio.to_thread(self.starting, query)
        return self.starting(query)

    def _in_conversation(self, query: str) -> dict[str, Any]:
        conversation, store = self._agent.conversation, self._store
        earlier: Conversation | AgentState
        if (after := self._given.get("after")) is None:
            after, earlier = self._last_stored(), conversation
            self._check_deps(self._given.get("tags", after.tags if after else {}))
            self._history = list(conversation.messages)
            workspace, usage = conversation.workspace, conversation.usage
        else:
            after = self.load(after)
            conversation.check_after(after)
            if conversation.has(after.id):
                self._check_deps(self._given.get("tags", after.tags))
            earlier = closed_state(after)
            workspace = join(earlier.workspace, earlier.live, conversation.objects)
            usage = earlier.earlier_usage + after.usage
        store = store or (after.store if after else None)
        if store is None and self._given.get("key") is not None:
            store = self._thread_store  # its own, since agents share their graphs
        state = self._state(
            query,
            earlier.messages,
            workspace,
            bool(store and store.durable),
            earlier_usage=usage,
            owner=self.deps.owner,
            **{name: getattr(earlier, name) for name in ("window", "origin", "doubts", "active")},
        )
        return {"state": state, "after": after, "store": store}

    def _in_thread(self, query: str) -> dict[str, Any]:
        store, key = self._thread_store, self._given.get("key")

        def is_repeat() -> bool:
            with suppress(StoreError):
                return key is not None and bool(self._unbound.load(key, store=store))
            return False

        place = Thread(
            self._given["thread"],
            if_busy=self._given.get("if_busy", "queue"),
            token=self._token,
            agent=makeup(self._agent),
            deps=self._deps_marks(),
        )
        own = self._state(query, *self._agent.thread_start, True, thread=place, origin=OF_A_THREAD)
        own.owner = self.deps.owner
        if place.if_busy in ("interrupt", "steer"):
            # These act before the run begins. A stream that is not read only checks its options.
            self._unbound.stream(own, deps=self.deps, store=store, **self._passed)
        check, may_steer = partial(check_thread, self._agent), partial(self._may_steer, own)
        turns = store.runs(thread=place.name, limit=1)
        self._follows = turns[0] if turns else None
        options = next_turn(store, own, self._follows, check, is_repeat, may_steer)
        self._turn = options["turn"].number
        return options | {"store": store}

    def _may_steer(self, own: AgentState, running: Run[Any]) -> bool:
        """Whether a running turn would treat this message as a turn of its own would."""
        theirs = running.record.top.state
        mine, marks = (
            {*(own.thread.deps if own.thread else ())},
            {*theirs["thread"].get("deps", ())},
        )
        return (
            bool(mine == marks or mine & marks)
            and not any(agent.has_own_table for agent in self._agent.team().values())
            and not self._given.keys() & {"response_format", "pause_before"}
            and running.record.start.shape.name == self._agent.name
            and self._given.get("tags", running.tags) == running.tags
            and (theirs["tools"], theirs["structured"], "auto")
            == (list(own.tools), own.structured, own.tool_choice)
        )

    @property
    def place(self) -> tuple[int, str] | None:
        """The store and the thread that it adds a turn to, if any."""
        return (id(self._thread_store), self._given["thread"]) if "thread" in self._given else None

    @contextmanager
    def racing(self) -> Iterator[None]:
        """Have a turn try again if another caller took its number first, or deleted its thread."""
        self._turn, self._follows = -abs(self._turn), None
        try:
            yield
        except (ConflictError, StoreError) as error:
            if not error.run and self._follows and self._follows.id not in self._thread_store:
                return
            if error.run or self._turn <= 0 or not isinstance(error, ConflictError):
                raise
            last = self._thread_store.runs(thread=self._given["thread"], limit=1)
            if not last or (last[0].turn or 0) < self._turn:
                raise

    async def as_child(self, ctx: Context[Any], key: str, query: str, quiet: bool) -> Any:
        """Answer `query` in a new conversation inside the run that `ctx` belongs to."""
        agent, deps, above = self._agent, self.deps, ctx.deps
        if not isinstance(above, AgentDeps):
            above = AgentDeps(above if isinstance(above, Model) else deps.model, given=above)
        limits, doubts = inherited(ctx)
        deps = replace(deps.under(above), limits=limits_below(deps.limits, limits, ctx))
        shared = above.given if fits(type(above.given), agent.deps_type) else None
        # What the program's own runs left in the workspace is not for this run's user.
        workspace = agent.thread_start[1] if agent.conversation.is_used else agent.workspace
        given = self._state(query, [], workspace, ctx.durable, doubts=doubts)
        # The query identifies the call, so that it goes on after a change to the agent's options.
        given.model_fields_set.intersection_update({"messages"})
        state = await ctx.call(
            key, self._unbound, given, deps=self._with_given(deps, shared), quiet=quiet
        )
        doubts[:] = [name for name in doubts if name in state.doubts]
        if state.answer is None:
            raise StepLimitError(
                f"{agent.name} reached max_iterations={self._limit} before it had an answer."
            )
        return deps.output.parse(state.answer)

    def _state(
        self,
        query: str,
        history: Sequence[Message],
        workspace: Mapping[str, Any],
        durable: bool,
        **carried: Any,
    ) -> AgentState:
        if not isinstance(query, str):
            raise TypeError(
                f"A query is a string, not a {type(query).__name__}. "
                "Pass a history as Agent(messages=[...]), and images as images=[...]."
            )
        check_history(history)
        data, live = split(workspace, self.deps.objects, durable)
        images = attachments(self._given.get("images", ()), "images", Image)
        documents = attachments(self._given.get("documents", ()), "documents", Document)
        return self._unbound.state_type(
            messages=[
                *history,
                Message(role="user", text=query, images=images, documents=documents),
            ],
            first=len(history),
            workspace=data,
            live=live,
            tools=tuple(self.deps.every_tool()),
            functions=self.deps.functions(),
            tool_choice=self._choice,
            structured=self.deps.output is not TEXT,
            max_iterations=self._limit,
            **carried,
        )

    def _last_stored(self) -> Run[AgentState] | None:
        """The agent's last run, if the next can build on it."""
        last = self._agent.conversation.last
        if last is None or not self._agent.messages:
            return None
        is_same_store = last.store is self._store if self._store else not last.store.durable
        return last if is_same_store and last.id in last.store else None

    def continuing(self, run: RunRef) -> dict[str, Any]:
        """The arguments of the graph's `resume`, `recover` and `fork`."""
        conversation, name = self._agent.conversation, run.id if isinstance(run, Run) else run
        if conversation.has(name) and self._callers_deps is not None:
            self._check_deps(None, with_secrets=False)  # a key may be rotated during a pause
        self.deps = replace(self.deps, objects=dict(conversation.objects))
        for known in list(conversation.unfinished.values()):
            if name in (known.run.id, known.run.key):
                meanwhile = Meanwhile(known.workspace, dict(conversation.workspace))
                self.deps = replace(self.deps, objects=known.deps.objects, meanwhile=meanwhile)
                if "tools" in known.overridden - self._given.keys():
                    self.deps = replace(self.deps, tools=known.deps.tools)
                if "response_format" in known.overridden - self._given.keys():
                    self.deps = replace(self.deps, output=known.deps.output)
                self._given = dict.fromkeys(known.overridden) | self._given
        return {"id": run, "store": self._store, "on_event": self._listener}

    def forking(self, run: RunRef, changes: Mapping[str, Any] | None) -> dict[str, Any]:
        """The arguments of the graph's `fork`. It is in no thread, and asks anew about these functions."""
        options = self.continuing(run)
        self.deps = replace(self.deps, meanwhile=None)
        return options | {
            "changes": {"functions": self.deps.functions(), "thread": None, **(changes or {})}
        }

    def load(self, run: RunRef) -> Run[AgentState]:
        """A stored run. `DriftError` if these deps could not go on with it."""
        return self._unbound.bind(self.deps).load(run, store=self._store)

    @property
    def _listener(self) -> Any:
        return partial(tell, self._listeners) if self._listeners else None

    def follow(self, stream: Stream[Run[AgentState]] | AsyncStream[Run[AgentState]]) -> None:
        """Take the run from `stream`."""
        self._stream = stream

    def run_so_far(self) -> AgentRun | None:
        """The run, once it has begun."""
        if self._run is None and self._stream is not None:
            with suppress(ConflictError):
                return self.wrap(self._stream.run)
        return self._run

    def wrap(self, run: Run[AgentState]) -> AgentRun:
        """`run` with its output."""
        return AgentRun(run, self.deps.output, self._agent.answers_last)

    def finish(self, run: Run[AgentState]) -> AgentRun:
        """Note the run that the graph returned."""
        self._run = self.wrap(run)
        return self._run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        failed = getattr(error, "run", None)
        if isinstance(failed, Run):
            vars(error)["run"] = self.finish(failed)
        run, conversation = self.run_so_far(), self._agent.conversation
        self._run = run
        if self._display and run:
            self._display.show_cost(run.cost)
        if not run or run.thread or ("key" in self._given and not run.is_new):
            return
        whose = conversation.deps if self._callers_deps is None else self._whose(run.tags)
        if self._history is not None or (
            conversation.takes(run) and conversation.is_for(whose, with_secrets=False)
        ):
            conversation.deps = whose
            overridden = self._given.keys() & {"tools", "response_format"}
            conversation.absorb(run, self.deps, overridden, self._history)
