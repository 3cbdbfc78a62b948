"""An agent's own conversation: what it carries from one run to the next, and whose it is."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from agentgraph.agent.deps import AgentDeps
from agentgraph.agent.history_repair import closed_state, is_open
from agentgraph.agent.state import AgentState
from agentgraph.agent.window import Window
from agentgraph.api.run import Run, RunRef
from agentgraph.api.store import Store
from agentgraph.errors import ConflictError, GraphError
from agentgraph.journal.usage import Usage
from agentgraph.models import Message
from agentgraph.support.makers import Maker, fingerprint
from agentgraph.tools.workspace import digest, is_json, join, merged

OF_A_THREAD = "thread"
"""The `origin` of a thread's turns, which no agent ever takes into its own conversation."""


@dataclass
class Unfinished:
    """What a run that may yet go on has contributed so far, and the deps and options that it needs."""

    run: Run[AgentState]
    deps: AgentDeps
    overridden: set[str]
    messages: list[Message]
    workspace: dict[str, Any]
    usage: Usage
    doubts: list[str]


@dataclass(frozen=True)
class _MadeFrom:
    """The user of deps that `bind(make=...)` makes anew for each run."""

    make: Any
    tags: dict[str, str]


class Conversation:
    """The history, workspace and usage so far. The history is always one that a provider accepts."""

    def __init__(self, messages: Iterable[Message], workspace: Mapping[str, Any]) -> None:
        self.messages = list(messages)
        self.opening = tuple(self.messages)
        self.workspace = dict(workspace)
        self.first_workspace = {k: deepcopy(v) if is_json(v) else v for k, v in workspace.items()}
        self.user: Any = None  # see `user_of`
        self.is_used = False
        self.usage = Usage()
        self.last: Run[AgentState] | None = None
        self._window = Window()
        self._left_out: list[Message] = []
        self.objects: dict[str, Any] = {}
        self.unfinished: dict[str, Unfinished] = {}
        self.doubts: list[str] = []
        self.active = ""
        self._origin = ""
        self._runs: set[str] = set()

    def copy(self) -> "Conversation":
        """A copy that goes on from here, and shares nothing with this conversation."""
        workspace = {}
        for key, value in self.workspace.items():
            try:
                workspace[key] = deepcopy(value)
            except Exception as error:
                raise GraphError(
                    f"This agent cannot be copied, since workspace[{key!r}] cannot: {error}. "
                    "Give tools what they should share as deps."
                ) from None
        twin = Conversation(self.messages, workspace)
        twin.doubts, twin.active, twin.user = self.doubts, self.active, self.user
        twin.opening, twin.first_workspace = self.opening, self.first_workspace
        twin.is_used = self.is_used
        return twin

    def anew(self) -> "Conversation":
        """A new conversation with the messages and workspace that this one began with."""
        return Conversation(self.opening, self.first_workspace)

    def user_of(self, deps: Any, tags: Mapping[str, str] | None) -> Any:
        """What stands for the user of a run: its deps, or their maker with the tags that it gets.

        With no `deps` that is the present user, and with no `tags` they are the present ones.
        """
        if not isinstance(deps, Maker):
            return self.user if deps is None else deps
        if tags is None and isinstance(self.user, _MadeFrom):
            tags = self.user.tags
        return _MadeFrom(deps.make, dict(tags or {}))

    def is_for(self, user: Any, with_secrets: bool = True) -> bool:
        """Whether `user` may read it: it is theirs, or it holds nothing of anyone's yet."""
        if self.user is None or self.user is user:
            return True
        with suppress(Exception):  # which an array's == raises
            if self.user == user:
                return True
            is_blank = not self.messages or tuple(self.messages) == self.opening
            if is_blank and self.workspace == self.first_workspace:
                return True
        return fingerprint(self.user, with_secrets) == fingerprint(user, with_secrets)

    def check_user(
        self, agent: str, deps: Any, tags: Mapping[str, str] | None, with_secrets: bool = True
    ) -> None:
        """Raise unless a run of the `agent` with these deps and tags may read it."""
        if not self.is_for(None if deps is None else self.user_of(deps, tags), with_secrets):
            what = "tags, of which its deps are made" if isinstance(deps, Maker) else "deps"
            raise ConflictError(
                f"The agent {agent} is in a conversation with other {what}, which this run would "
                "read. Give each user a thread=, or an agent of their own with agent.bind(deps)."
            )

    def reset(self) -> None:
        """Forget the history."""
        self.messages, self.last, self.doubts, self.active = [], None, [], ""

    @property
    def origin(self) -> str:
        """A hash of the workspace that it began with."""
        return self._origin or digest(self.workspace)

    def has(self, run: RunRef) -> bool:
        """Whether a run is one of its own."""
        return (run.id if isinstance(run, Run) else run) in self._runs

    def unfinished_run(self, run: RunRef) -> Unfinished | None:
        """What it has noted of one of its runs that may yet go on."""
        name = run.id if isinstance(run, Run) else run
        known = list(self.unfinished.values())
        return next((one for one in known if name in (one.run.id, one.run.key)), None)

    def last_run_in(self, store: Store | None) -> Run[AgentState] | None:
        """Its last run, if the next one in `store` can build on it, and so store only what it adds."""
        if (last := self.last) is None or not self.messages:
            return None
        is_same_store = last.store is store if store else not last.store.durable
        return last if is_same_store and last.id in last.store else None

    def may_adopt(self, run: Run[AgentState]) -> bool:
        """Whether to adopt a run that was resumed or forked here. Another user's is never adopted."""
        if self.has(run.id) or (run.parent and self.has(run.parent.id)):
            return True
        is_unused = not self.messages or (not self._runs and tuple(self.messages) == self.opening)
        return is_unused and run.state.origin != OF_A_THREAD and self._fits(run.state)

    def check_after(self, run: Run[AgentState]) -> None:
        """Raise if going on after `run` would lose its work, or this workspace."""
        if is_open(run):
            raise ConflictError(
                f"Run {run.id} is {run.status}, and a run after it would miss what it goes on to do. "
                "Answer or cancel it first, or use thread=, which takes messages meanwhile."
            )
        if not (self.has(run.id) or run.state.origin == OF_A_THREAD or self._fits(run.state)):
            raise ConflictError(
                f"Run {run.id} has a workspace of its own, which began as another than this agent's. "
                "Use an agent with no workspace, and pass what belongs to the caller as deps."
            )

    def _fits(self, state: AgentState) -> bool:
        # Runs of format 1 have no origin.
        return (
            not self.workspace
            or self.workspace == state.workspace
            or state.origin in ("", self.origin)
        )

    @property
    def window(self) -> Window:
        """The last run's window, unless the messages that it leaves out have been edited since."""
        if self.messages[: len(self._left_out)] == self._left_out:
            return self._window
        return replace(self._window, start=0, summary="")

    def add_run(
        self,
        run: Run[AgentState],
        user: Any,
        deps: AgentDeps,
        overridden: set[str],
        history: list[Message] | None,
    ) -> None:
        """Add a run's messages, workspace and usage, however it stopped.

        `history` is what the run began with, if it is new.
        """
        self.user = user
        state = closed_state(run, history or ())
        messages, workspace = state.messages, join(state.workspace, state.live, deps.objects)
        known = self.unfinished.pop(run.id, None)
        own = messages[state.first :]
        if known:
            # Other runs may have come while this one waited. Keep their messages and their changes.
            self._replace_messages(known.messages, own, messages)
            before = (
                deps.meanwhile.now
                if deps.meanwhile and deps.meanwhile.is_taken_in
                else known.workspace
            )
            workspace_now = merged(before, workspace, self.workspace)
            self.doubts = sorted({*self.doubts} - {*known.doubts} | {*state.doubts})
        else:
            # Earlier messages stay the same objects, whose encodings are cached.
            kept = state.first if self.messages == messages[: state.first] else 0
            self.messages[kept:], workspace_now = messages[kept:], workspace
            self.doubts = state.doubts
        self.workspace.clear()
        self.workspace.update(workspace_now)
        if known:
            self.usage += run.usage - known.usage
        elif history is not None or self.usage != Usage():
            self.usage += run.usage
        else:
            self.usage = state.earlier_usage + run.usage
        self.last, self.objects, self.is_used = run, deps.objects, True
        self.active, self._origin = state.active, state.origin
        self._runs.update(filter(None, [run.id, run.key]))
        self._window, self._left_out = state.window, messages[: state.window.start]
        if run.status != "done":
            before = join(deepcopy(state.workspace), state.live, deps.objects)
            self.unfinished[run.id] = Unfinished(
                run, deps, overridden, own, before, run.usage, state.doubts
            )

    def _replace_messages(
        self, old: list[Message], new: list[Message], whole: list[Message]
    ) -> None:
        """Put a run's `new` messages where its `old` ones are. After a reset, take its `whole` history."""
        for start in reversed(range(len(self.messages))):
            if self.messages[start] == old[0] and self.messages[start : start + len(old)] == old:
                self.messages[start : start + len(old)] = new
                return
        self.messages += new if self.messages else whole
