"""Making one model call again with an edited prompt, as a fork that holds only that call.

The journal does not hold a model, so the run is replayed as far as the call to find it. A replay
takes no effect and asks no model, and the fork runs no tool.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import TypeAdapter

from agentgraph import END, Context, Graph, Run, State
from agentgraph.api.job import Job
from agentgraph.engine.hooks import NO_HOOKS
from agentgraph.engine.session import Session
from agentgraph.engine.signals import Halt
from agentgraph.errors import AgentGraphError
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import Listener, Parent, RunStarted
from agentgraph.journal.fold import Record
from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Effect, Scope, Step
from agentgraph.models import Reply, Request
from agentgraph.models.resolve import settled_auto
from agentgraph.replay.replay import Replay, ReplayJob
from agentgraph.state.patch import whole
from agentgraph.support.functions import awaited
from agentgraph.targets.actions import Action
from agentgraph.targets.target import Target
from agentgraph.view.conversation import kind_of, reply_of

Generate = Callable[[Request], Any]


class Rerun(State):
    """The fork's state: the `edited` texts, and the reply that the original call got."""

    edited: list[str]
    original_reply: dict[str, Any] | None


class _FoundError(AgentGraphError):
    """The replay has come to the call."""


class _Finder(Replay):
    """A replay that stops at one effect, and keeps the function that the effect would call."""

    def __init__(self, run: Run[Any], plan: Plan, place: tuple[Any, int, str]) -> None:
        super().__init__(run, plan)
        self._place = place
        self.found: partial[Any] | None = None

    def stand_in(self, scope: Scope, call: Call) -> Callable[[], Any]:
        if (scope.address, len(scope.steps), call.key) == self._place:
            self.found = call.invoke
            raise Halt(_FoundError())
        return super().stand_in(scope, call)


@dataclass(frozen=True)
class RerunPrompt(Action):
    """Repeat the model call that event number `call` started, with new `texts` by message index."""

    needs_code = True
    call: int
    texts: list[tuple[int, str]]

    def by_code(self, run: Run[Any], target: Target, on_event: Listener) -> Run[Any]:
        """Make the call, and give the fork that holds it."""
        scope, step, effect = _model_call(run.record, self.call)
        request = self._edited(TypeAdapter(Request).validate_python(effect.arguments["request"]))
        settled_auto.set(target.origin.model)
        generate = _find(target, run, (scope.address, step.index, effect.key))
        state = Rerun(edited=[text for _, text in self.texts], original_reply=reply_of(effect))
        graph = _asking(generate, request, f"{target.name} (edited prompt)")
        at = scope.address[0][0] if scope.address else step.index
        return _fork_as(graph, state, run, at).with_listener(on_event).wait()

    def _edited(self, request: Request) -> Request:
        messages = list(request.messages)
        for index, text in self.texts:
            if not 0 <= index < len(messages):
                raise AgentGraphError(f"This prompt has no message {index}.")
            # An echo would bring the old text back.
            messages[index] = replace(messages[index], text=text, echo=None)
        return replace(request, messages=messages)


def _asking(generate: Generate, request: Request, name: str) -> Graph[Rerun, None]:
    """A graph whose one node makes one model call."""

    async def model(request: Request) -> Reply:
        reply: Reply = await generate(request)
        return reply

    async def ask(state: Rerun, ctx: Context[None]) -> None:
        await ctx.effect("model", model, request, read_only=True)

    return Graph(Rerun, {ask: END}, name=name)


def _fork_as(graph: Graph[Rerun, None], state: Rerun, run: Run[Any], at: int) -> Job:
    """A job that runs `graph`, and is stored as a fork from step `at` of `run`."""

    async def opening(job: Job, session: Session) -> Any:
        given, document = graph.plan.drafts.adopt(state)
        start = RunStarted(
            shape=graph.shape,
            node="ask",
            patch=whole(document),
            max_steps=1,
            parent=Parent(run.id, 1, "fork", at),
            tags=run.tags,
        )
        await session.create(start, run.record.after(1).inheritance())
        return given

    return Job(graph.plan, None, run.store, NO_HOOKS.new_id(), opening)


def _model_call(record: Record, seq: int) -> tuple[Scope, Step, Effect]:
    for scope in record.scopes:
        for step in scope.visits:
            for effect in step.effects:
                if effect.seq == seq and kind_of(effect, effect.arguments) == "model":
                    return scope, step, effect
    raise AgentGraphError(f"Run {record.id} has no such model call. Load its page again.")


def _find(target: Target, run: Run[Any], place: tuple[Any, int, str]) -> Generate:
    """Replay the run up to the effect at `place`, and give a function that asks its model."""
    subject = target.subject
    if isinstance(subject, Graph):
        deps = subject.deps_for(None, absent=True)
    else:
        deps = subject.setup().live_deps(for_replay=True)
    # A replay leaves out the last step of a run that is going or cancelled, and the call may be in it.
    stopped: Run[Any] = Run(run.record.after(len(run.events)), run.store)
    if stopped.status in ("running", "cancelled"):
        stopped.record.status = "failed"
    finder = _Finder(stopped, subject.plan, place)
    try:
        with suppress(_FoundError):
            ReplayJob(finder, deps).wait()
    except AgentGraphError as error:
        if finder.found is None:
            raise AgentGraphError(f"Today's code does not come to this call: {error}") from None
    if finder.found is None:
        raise AgentGraphError("Today's code does not come to this call. Start a new run.")
    return partial(_call_again, finder.found)


async def _call_again(found: "partial[Any]", request: Request) -> Any:
    fn, *args = found.args
    if model := getattr(fn, "model", None):  # an agent's call, whose context has ended
        return await model.generate(request)
    args = [request if isinstance(value, Request) else value for value in args]
    named = found.keywords | ({"request": request} if "request" in found.keywords else {})
    return await awaited(fn(*args, **named))
