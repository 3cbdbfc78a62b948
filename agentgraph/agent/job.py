"""An agent's jobs. Each wraps a job of its graph in what a conversation needs.

`Query` adds a run to the agent's own conversation, `Turn` adds one to a thread, and `Continuation`
goes on with a stored run. All begin from a `Setup`, and know nothing else of their agent.
"""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any

from agentgraph.agent.conversation import OF_A_THREAD, Conversation
from agentgraph.agent.deps import AgentDeps, inherited, passing_down
from agentgraph.agent.display import Display, Update
from agentgraph.agent.handoffs import AgentGraph
from agentgraph.agent.history_repair import check_history, closed_state
from agentgraph.agent.options import attachments
from agentgraph.agent.output import TEXT, AgentRun
from agentgraph.agent.run_queue import Place
from agentgraph.agent.state import AgentState, Thread
from agentgraph.agent.threads import ThreadOwner, next_turn
from agentgraph.api import verbs
from agentgraph.api.forms import BaseJob
from agentgraph.api.job import Job
from agentgraph.api.lookup import first_stored, id_of, ids_for
from agentgraph.api.run import Run, RunRef
from agentgraph.api.store import Store
from agentgraph.engine.context import Context
from agentgraph.engine.executors import Executor
from agentgraph.errors import ConflictError, GraphError, StepLimitError, StoreError
from agentgraph.journal.events import Listener
from agentgraph.models import Document, Image, Message, Model
from agentgraph.replay.missing_deps import Absent
from agentgraph.stores.base import RunInfo
from agentgraph.support.makers import Maker, fingerprint
from agentgraph.support.read_only import reader
from agentgraph.tools.workspace import Meanwhile, join, split

_PASSED_ON = ("key", "tags", "pause_before")  # the options that go to the graph as they are
_CARRIED = ("window", "origin", "doubts", "active")  # from one run of a conversation to the next


@dataclass
class Setup:
    """An agent's settings with the options of one call on top, all checked. `Agent.setup` makes it."""

    graph: AgentGraph
    deps: AgentDeps
    """The model, tools and so on. `live_deps` adds the user's own."""
    given: Any
    """The user's own deps, which are of `deps_type`. None if there are none."""
    deps_type: Any
    options: dict[str, Any]
    """Those of this call that are not None."""
    overridden: set[str]
    """Which of `model`, `tools` and `response_format` the run has of its own."""
    max_iterations: int
    store: Store | None
    thread_store: Store
    conversation: Conversation
    display: Display | None
    listeners: list[Listener]
    answers_last: bool

    def live_deps(self, *, for_replay: bool = False) -> AgentDeps | Maker:
        """What the graph is run with. A replay needs the user's deps only to make a system prompt."""
        prompt = self.deps.prompt
        is_needed = not for_replay or (prompt is not None and not prompt.takes_context)
        if self.given is None and self.deps_type is not None and is_needed:
            name = getattr(self.deps_type, "__name__", self.deps_type)
            raise GraphError(
                f"The agent {self.deps.name} needs deps. "
                f"Pass deps={name}(...), or use agent.bind({name}(...))."
            )
        if for_replay and self.given is None and self.deps_type is not None:
            return self.deps.with_given(Absent(self.deps_type))
        if isinstance(self.given, Maker) and (is_needed or prompt or self.deps.middleware):
            return replace(self.given, template=self.deps)
        return self.deps if self.given is None else self.deps.with_given(self.given)

    def first_state(
        self,
        query: str,
        history: Sequence[Message],
        workspace: Mapping[str, Any],
        durable: bool,
        **fields: Any,
    ) -> AgentState:
        """The state of a run that asks `query` after `history`, in a store that may be `durable`."""
        if not isinstance(query, str):
            raise TypeError(
                f"A query is a string, not a {type(query).__name__}. "
                "Pass a history as Agent(messages=[...]), and images as images=[...]."
            )
        check_history(history)
        data, live = split(workspace, self.deps.objects, durable)
        images = attachments(self.options.get("images", ()), "images", Image)
        documents = attachments(self.options.get("documents", ()), "documents", Document)
        return self.graph.state_type(
            messages=[
                *history,
                Message(role="user", text=query, images=images, documents=documents),
            ],
            first=len(history),
            workspace=data,
            live=live,
            tools=tuple(self.deps.every_tool()),
            functions=self.deps.functions(),
            tool_choice=self.options.get("tool_choice", "auto"),
            structured=self.deps.output is not TEXT,
            front_end=self.options.get("front_end"),
            max_iterations=self.max_iterations,
            **fields,
        )

    def prepare_to_continue(self, run: RunRef) -> None:
        """Get ready to go on with a stored run.

        One that began in this conversation gets back its live objects, tools and format, and is
        told how the workspace has changed since it stopped.
        """
        conversation = self.conversation
        if conversation.has(run) and self.given is not None:
            # Secrets do not count, since a key may be rotated during a pause.
            conversation.check_user(self.deps.name, self.given, None, with_secrets=False)
        if (known := conversation.unfinished_run(run)) is None:
            self.deps = replace(self.deps, objects=dict(conversation.objects))
            return
        kept = known.overridden - self.overridden
        self.overridden |= kept
        self.deps = replace(
            self.deps,
            objects=known.deps.objects,
            model=(known.deps if "model" in kept else self.deps).model,
            tools=(known.deps if "tools" in kept else self.deps).tools,
            output=(known.deps if "response_format" in kept else self.deps).output,
            meanwhile=Meanwhile(known.workspace, dict(conversation.workspace)),
        )

    def load(self, run: RunRef) -> AgentRun[Any, Any]:
        """A stored run. `DriftError` if these deps could not go on with it."""
        return self.wrap(verbs.load(self.graph.plan, run, self.deps, self.store))

    def replay(self, run: Run[Any]) -> BaseJob[AgentRun[Any, Any]]:
        """The job that replays `run`. It leaves the conversation as it is."""
        from agentgraph.replay.replay import Replay, ReplayJob

        return ReplayJob(Replay(run, self.graph.plan), self.live_deps(for_replay=True), self.wrap)

    def wrap(self, run: Run[AgentState]) -> AgentRun:
        """`run` with its output."""
        return AgentRun(run, self.deps.output, self.answers_last)


class AgentJob(BaseJob[AgentRun[Any, Any]]):
    """Waits for its place, does a job of the graph, and hands the run to the conversation."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.listeners = setup.listeners
        self._place: Place | None = None
        self._job: BaseJob[Run[Any]] | None = None
        self._run: AgentRun | None = None
        self._history: list[Message] | None = None  # if the run began from the conversation's own

    @abstractmethod
    def _take_place(self, blocks: bool) -> Place | None:
        """Its place among the calls on the same conversation, if it needs one."""

    @abstractmethod
    async def _build(self, executor: Executor) -> BaseJob[Run[Any]]:
        """The graph's job. No earlier call is still changing the conversation."""

    def begin(self, blocks: bool) -> None:
        self._place = self._take_place(blocks)

    async def on(self, executor: Executor) -> AgentRun:
        if self._place:
            await self._place.reached()
        self._job = await self._build(executor)
        await self._job.on(executor)
        assert self.run is not None
        return self.run

    def end(self, error: BaseException | None) -> None:
        try:
            super().end(error)
            if run := self.run:
                self.finish(run)
        finally:
            if self._place:
                self._place.leave()

    @property
    def run(self) -> AgentRun | None:
        if (run := self._job.run if self._job else None) is None:
            return None
        if self._run is None or self._run.recent is not run.recent:
            self._run = self.setup.wrap(run)
        return self._run

    def finish(self, run: AgentRun) -> None:
        """Show what `run` cost. If it belongs to the conversation, add it there, however it stopped."""
        setup, conversation = self.setup, self.setup.conversation
        if setup.display:
            setup.display.show_cost(run.cost)
        if run.thread or ("key" in setup.options and not run.is_new):
            return
        user = conversation.user_of(setup.given, run.tags)
        if self._history is not None or (
            conversation.may_adopt(run) and conversation.is_for(user, with_secrets=False)
        ):
            conversation.add_run(run, user, setup.deps, setup.overridden, self._history)


class Continuation(AgentJob):
    """Goes on with a stored run. `verb(plan, run, deps=, store=)` gives the graph's job.

    With `blocks_conversation`, a run of the agent's own conversation keeps the others waiting meanwhile.
    """

    def __init__(
        self,
        setup: Setup,
        run: RunRef,
        verb: Callable[..., BaseJob[Run[Any]]],
        blocks_conversation: bool = True,
    ) -> None:
        super().__init__(setup)
        self._ref = run
        self._verb = verb
        self._blocks_conversation = blocks_conversation

    def _take_place(self, blocks: bool) -> Place | None:
        if self._blocks_conversation and self.setup.conversation.has(self._ref):
            return Place(self.setup.conversation, self.opened_as, blocks=blocks, is_own=True)
        return None

    async def _build(self, executor: Executor) -> BaseJob[Run[Any]]:
        self.setup.prepare_to_continue(self._ref)
        deps = self.setup.live_deps()
        return self._verb(self.setup.graph.plan, self._ref, deps=deps, store=self.setup.store)


class Fork(Continuation):
    """Begins a run at a step of a stored one: in no thread, on the workspace of then, with today's tools."""

    def __init__(self, setup: Setup, run: RunRef, at: int, changes: Mapping[str, Any]) -> None:
        super().__init__(setup, run, partial(verbs.fork, at=at))
        self._changes = changes

    async def _build(self, executor: Executor) -> BaseJob[Run[Any]]:
        setup = self.setup
        setup.prepare_to_continue(self._ref)
        setup.deps = replace(setup.deps, meanwhile=None)
        changes = {"functions": setup.deps.functions(), "thread": None, **self._changes}
        deps = setup.live_deps()
        return self._verb(
            setup.graph.plan, self._ref, changes=changes, deps=deps, store=setup.store
        )


class NewRun(AgentJob):
    """Answers a query in a new run."""

    def __init__(self, setup: Setup, query: str) -> None:
        super().__init__(setup)
        self._query = query
        self._is_shown = False
        self._passed = {name: setup.options[name] for name in _PASSED_ON if name in setup.options}

    @abstractmethod
    def beginning(self) -> dict[str, Any]:
        """Where the run begins, as arguments of `verbs.start`. Its first state is `given`."""

    @property
    @abstractmethod
    def _reads_a_disk(self) -> bool:
        """Whether `beginning` may block, and so must stay off an event loop."""

    def graph_job(self, deps: Any, **changes: Any) -> Job:
        """The graph's job with these `deps`. `changes` replace arguments of `verbs.start`."""
        setup, arguments = self.setup, self.beginning() | self._passed
        if setup.display and not self._is_shown:
            setup.display.show(Update("query", self._query))
            self._is_shown = True
        steps = setup.max_iterations * len(setup.graph.shape.nodes) + 1
        arguments["max_steps"] = max(verbs.DEFAULT_MAX_STEPS, steps)
        return verbs.start(setup.graph.plan, deps=deps, **arguments | changes)

    async def _build(self, executor: Executor) -> Job:
        build = partial(self.graph_job, self.setup.live_deps())
        return await executor.wait_for_store(build) if self._reads_a_disk else build()

    def submit(self) -> str:
        """Only store the run, and leave its steps to workers. Gives its id."""
        return self.graph_job(None).submit()


class Query(NewRun):
    """A run that follows the agent's own conversation, or the stored run that `after` names."""

    def _take_place(self, blocks: bool) -> Place:
        return Place(self.setup.conversation, self.opened_as, blocks=blocks, is_own=True)

    @property
    def _reads_a_disk(self) -> bool:
        store, has_history = self.setup.store, bool(self.setup.conversation.messages)
        return "after" in self.setup.options or bool(has_history and store and store.durable)

    def beginning(self) -> dict[str, Any]:
        setup, conversation, options = self.setup, self.setup.conversation, self.setup.options
        check_user = partial(conversation.check_user, setup.deps.name, setup.given)
        earlier: Conversation | AgentState
        after: Run[AgentState] | None
        if "after" in options:
            after = setup.load(options["after"])
            conversation.check_after(after)
            if conversation.has(after.id):
                check_user(options.get("tags", after.tags))
            earlier = closed_state(after)
            workspace = join(earlier.workspace, earlier.live, conversation.objects)
            usage = earlier.earlier_usage + after.usage
        else:
            after, earlier = conversation.last_run_in(setup.store), conversation
            check_user(options.get("tags", after.tags if after else {}))
            self._history = list(conversation.messages)
            workspace, usage = conversation.workspace, conversation.usage
        store = setup.store or (after.store if after else None)
        if store is None and "key" in options:
            store = setup.thread_store  # the agent's own, since agents share their graphs
        state = setup.first_state(
            self._query,
            earlier.messages,
            workspace,
            bool(store and store.durable),
            earlier_usage=usage,
            owner=setup.deps.owner,
            **{name: getattr(earlier, name) for name in _CARRIED},
        )
        return {"given": state, "after": after, "store": store}


class Turn(NewRun):
    """A run at the end of a thread. It tries again if another caller gets that place first.

    Only with `may_steer` can its message be handed to a turn that is running.
    """

    def __init__(self, setup: Setup, query: str, owner: ThreadOwner, may_steer: bool) -> None:
        super().__init__(setup, query)
        self._owner = owner
        self._may_steer = may_steer
        self._thread: str = setup.options["thread"]
        self._store = setup.thread_store
        # By this a message is known again when it tries anew, or is sent again with its key.
        seed = setup.options.get("key") or os.urandom(8)
        self._token = sha256(ascii(seed).encode()).hexdigest()[:16]
        self._is_for_workers = False
        self._follows: RunInfo | None = None  # the thread's last turn, as this try found it
        self._number: int | None = None  # that this try asks for

    def _take_place(self, blocks: bool) -> Place:
        return Place((self._store, self._thread), self.opened_as, blocks=blocks, is_own=False)

    @property
    def _reads_a_disk(self) -> bool:
        return self._store.durable

    async def on(self, executor: Executor) -> AgentRun:
        while True:
            try:
                return await super().on(executor)
            except (ConflictError, StoreError) as error:
                if not self._lost_race(error):
                    raise

    def submit(self) -> str:
        self._is_for_workers = True
        while True:
            try:
                return super().submit()
            except (ConflictError, StoreError) as error:
                if not self._lost_race(error):
                    raise

    def _lost_race(self, error: ConflictError | StoreError) -> bool:
        """Whether this try failed since another caller took its number, or deleted its thread."""
        follows, number = self._follows, self._number
        self._follows = self._number = None
        if error.run:
            return False
        if follows and follows.id not in self._store:
            return True
        if number is None or not isinstance(error, ConflictError):
            return False
        last = self._last_turn()
        return last is not None and (last.turn or 0) >= number

    def _last_turn(self) -> RunInfo | None:
        return next(iter(self._store.runs(thread=self._thread, limit=1)), None)

    def beginning(self) -> dict[str, Any]:
        setup, conversation = self.setup, self.setup.conversation
        thread = Thread(
            self._thread,
            if_busy=setup.options.get("if_busy", "queue"),
            token=self._token,
            agent=self._owner.identity,
            deps=self._deps_marks(),
        )
        own = setup.first_state(
            self._query,
            conversation.opening,
            conversation.first_workspace,
            durable=True,
            thread=thread,
            origin=OF_A_THREAD,
            owner=setup.deps.owner,
        )
        if isinstance(replaced := setup.options.get("replace"), str):
            replaced = id_of(setup.graph.plan, replaced, self._store)
        if replaced is not None or thread.if_busy in ("interrupt", "steer"):
            # These act on another turn before this one begins, so check its options first.
            verbs.start(setup.graph.plan, own, None, self._store, **self._passed)
        self._follows = self._last_turn()
        self._number = ((self._follows and self._follows.turn) or 0) + 1
        may_steer = partial(self._is_alike, own)
        arguments = next_turn(
            self._store, own, self._follows, self._owner, self._has_run, may_steer, replaced
        )
        return arguments | {"store": self._store}

    def _has_run(self) -> bool:
        """Whether this message has a key, and was sent before."""
        key, plan = self.setup.options.get("key"), self.setup.graph.plan
        return key is not None and bool(first_stored(ids_for(plan, key), self._store))

    def _deps_marks(self) -> tuple[str, ...]:
        """Hashes of the user's deps. Two turns with the same tags and deps have one in common."""
        deps = self.setup.given
        if deps is None:
            return ()
        if self._is_for_workers:
            return ("workers",)
        # The second holds for the very same object, whatever its tools have since changed in it.
        return fingerprint(deps), fingerprint(deps, by_identity=True)

    def _is_alike(self, own: AgentState, running: Run[Any]) -> bool:
        """Whether a running turn would treat this message as a turn of its own would."""
        options, theirs = self.setup.options, running.record.top.state
        marks, their_marks = set(self._deps_marks()), set(theirs["thread"].get("deps", ()))
        return (
            self._may_steer
            and bool(marks == their_marks or marks & their_marks)
            and not options.keys() & {"model", "response_format", "pause_before"}
            and running.record.start.shape.name == self._owner.name
            and options.get("tags", running.tags) == running.tags
            and (theirs["tools"], theirs["structured"]) == (list(own.tools), own.structured)
            and own.tool_choice == "auto"
        )


async def run_as_child(setup: Setup, ctx: Context[Any], key: str, query: str, quiet: bool) -> Any:
    """Answer `query` in a new conversation, inside the run that `ctx` belongs to. Gives the output."""
    deps, conversation, passed = setup.deps, setup.conversation, inherited(ctx)
    above = passed.agent or deps
    if isinstance(ctx.deps, Model):
        above = replace(above, model=ctx.deps)
    # What holds for a turn's tools holds for those of an agent that any of its nodes calls.
    turn = ctx.top_state if passed.agent else {}
    doubts = passed.doubts if passed.doubts is not None else list(turn.get("doubts", ()))
    read_only = turn.get("read_only") is True and not reader.get()
    setup.deps = deps.under(above)
    # What the program's own runs left in the workspace is not for this run's user.
    workspace = conversation.first_workspace if conversation.is_used else conversation.workspace
    first = setup.first_state(query, [], workspace, ctx.durable, doubts=doubts, read_only=read_only)
    # The query identifies the call, so that it goes on after a change to the agent's options.
    first.model_fields_set.intersection_update({"messages"})
    with passing_down(passed._replace(doubts=list(doubts))):
        is_quiet = quiet or passed.quiet
        state = await ctx.call(key, setup.graph, first, deps=setup.live_deps(), quiet=is_quiet)
    doubts[:] = [name for name in doubts if name in state.doubts]
    if state.answer is None:
        raise StepLimitError(
            f"{deps.name} reached max_iterations={setup.max_iterations} before it had an answer."
        )
    return deps.output.parse(state.answer)
