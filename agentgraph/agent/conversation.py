"""What an agent carries from one run to the next."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from agentgraph.agent.nodes.act import record_failure, record_result
from agentgraph.agent.nodes.approve import keyed
from agentgraph.agent.nodes.observe import observe
from agentgraph.agent.state import AgentDeps, AgentState
from agentgraph.agent.window import Window
from agentgraph.api.run import Run
from agentgraph.journal.usage import Usage
from agentgraph.models import Message
from agentgraph.tools.results import ToolResult
from agentgraph.tools.workspace import join, merged

_INTERRUPTED = "This call was interrupted. It may or may not have taken effect."


@dataclass
class Unfinished:
    """What a run that may yet go on has contributed so far, and the deps and options that it needs."""

    run: Run[AgentState]
    deps: AgentDeps
    overridden: set[str]
    messages: list[Message]
    workspace: dict[str, Any]
    usage: Usage


class Conversation:
    """The history, workspace and usage so far. The history is always one that a provider accepts."""

    def __init__(self, messages: Iterable[Message], workspace: Mapping[str, Any]) -> None:
        self.messages = list(messages)
        self.opening = tuple(self.messages)
        self.workspace = dict(workspace)
        self.usage = Usage()
        self.last: Run[AgentState] | None = None
        self._window = Window()
        self._left_out: list[Message] = []
        self.objects: dict[str, Any] = {}
        self.unfinished: dict[str, Unfinished] = {}

    @property
    def window(self) -> Window:
        """The last run's window, unless the messages that it leaves out have been edited since."""
        if self.messages[: len(self._left_out)] == self._left_out:
            return self._window
        return replace(self._window, start=0, summary="")

    def absorb(
        self, run: Run[AgentState], deps: AgentDeps, overridden: set[str], is_new: bool
    ) -> None:
        """Take in what a run has done, however it stopped. `is_new` if it began with this call."""
        state = closed_state(run)
        messages, workspace = state.messages, join(state.workspace, state.live, deps.objects)
        known = self.unfinished.pop(run.id, None)
        own = messages[state.first :]
        if known:
            # Other runs may have come while this one waited. Keep their turns and their changes.
            self._replace_turns(known.messages, own, messages)
            workspace_now = merged(known.workspace, workspace, self.workspace)
        else:
            # Earlier messages stay the same objects, whose encodings are cached.
            kept = state.first if self.messages == messages[: state.first] else 0
            self.messages[kept:], workspace_now = messages[kept:], workspace
        self.workspace.clear()
        self.workspace.update(workspace_now)
        if known:
            self.usage += run.usage - known.usage
        elif is_new or self.usage != Usage():
            self.usage += run.usage
        else:
            self.usage = state.earlier_usage + run.usage
        self.last, self.objects = run, deps.objects
        self._window, self._left_out = state.window, messages[: state.window.start]
        if run.status != "done":
            before = join(deepcopy(state.workspace), state.live, deps.objects)
            self.unfinished[run.id] = Unfinished(run, deps, overridden, own, before, run.usage)

    def _replace_turns(self, old: list[Message], new: list[Message], whole: list[Message]) -> None:
        for start in reversed(range(len(self.messages))):
            if self.messages[start] == old[0] and self.messages[start : start + len(old)] == old:
                self.messages[start : start + len(old)] = new
                return
        self.messages += new if self.messages else whole


def closed_state(run: Run[AgentState]) -> AgentState:
    """A copy of the run's state in which every call has a result: its real one, if it got that far."""
    state = run.state_before(len(run.steps))
    if not state.calls:
        return state
    current = run.current
    effects = {e.key: e for e in current.effects} if current and current.node == "act" else {}
    for key, call in keyed(state.calls):
        effect = effects.get(key)
        if call.id in state.results:
            continue
        if effect is None:
            if current and any(child.key == key for child in current.children):
                state.refuse(call, _INTERRUPTED)
        elif effect.status == "done":
            result = effect.result
            record_result(state, call, result if isinstance(result, str) else ToolResult(**result))
        elif effect.status == "started":
            state.refuse(call, _INTERRUPTED)
        elif effect.errors:
            record_failure(state, call, effect.errors[-1])
    observe(state)
    return state
