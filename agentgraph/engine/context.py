"""What a node can ask of the engine."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, overload

from typing_extensions import TypeVar

from agentgraph.engine.arguments import Capability, unwrapped
from agentgraph.engine.attempt import Attempt
from agentgraph.engine.effects import EffectCall
from agentgraph.engine.race import Race
from agentgraph.engine.session import Session
from agentgraph.engine.waits import Responder, ask, receive, receive_new, sleep
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import Aside, Progress
from agentgraph.journal.rules import ByName, carried_key
from agentgraph.journal.steps import Effect, Scope
from agentgraph.journal.usage import Spent, Usage
from agentgraph.state.state import S
from agentgraph.support.context_vars import restore
from agentgraph.support.functions import ManagedEffect
from agentgraph.support.makers import Maker
from agentgraph.support.retrying import policy_problem
from agentgraph.support.secrets import redact
from agentgraph.support.times import Delay

if TYPE_CHECKING:
    from tenacity import BaseRetrying

T = TypeVar("T")
D_co = TypeVar("D_co", covariant=True, default=None)
S_co = TypeVar("S_co", covariant=True)
ChildRunner = Callable[[Attempt, str, Plan, Any, Any, bool, Aside], Awaitable[Any]]
_by_name: ContextVar[tuple[Session, ByName] | None] = ContextVar("by_name", default=None)


class Child(Protocol[S_co]):
    """A graph, as `ctx.call` needs it."""

    @property
    def plan(self) -> Plan: ...
    @property
    def state_type(self) -> type[S_co]: ...
    def deps_for(self, given: Any, inherited: Any) -> Any: ...


class Context(Capability, Generic[D_co]):
    """A node's way to the outside.

    A node that is retried, resumed or recovered runs again from its top; only `ctx` remembers.
    Each effect, question and child has a `key` that is unique within one visit to the node.
    """

    __slots__ = ("_attempt", "_deps", "_error", "_plan", "_prefix", "_run_child")

    def __init__(
        self, attempt: Attempt, plan: Plan, error: Exception | None, run_child: ChildRunner
    ) -> None:
        self._attempt = attempt
        self._deps = attempt.deps
        self._plan = plan
        self._run_child = run_child
        self._error = error
        self._prefix = ""

    @property
    def deps(self) -> D_co:
        """The live objects that the run was given."""
        return self._deps  # type: ignore[no-any-return]

    @property
    def error(self) -> Exception | None:
        """The exception whose edge led here, if one did."""
        return self._error

    @property
    def run_id(self) -> str:
        """The id of the run."""
        return self._attempt.session.run_id

    @property
    def tags(self) -> dict[str, str]:
        """The tags that the run was started with."""
        return dict(self._attempt.session.record.start.tags)

    @property
    def usage(self) -> Usage:
        """The tokens that the whole run has used so far."""
        return self._attempt.session.usage

    @property
    def known_cost(self) -> Decimal:
        """The US dollars that the whole run has spent so far, on models whose price is known."""
        return self._attempt.session.spent(()).cost

    def spent(self) -> Spent:
        """What this node's graph has spent so far, with its children."""
        return self._attempt.session.spent(self._attempt.scope.address)

    @property
    def is_heard(self) -> bool:
        """Whether a stream or a listener gets what this node emits."""
        session = self._attempt.session
        return (
            bool(session.executor.listeners or session.progress)
            and self._attempt.scope.number not in session.muted
        )

    def with_deps(self, deps: T) -> Context[T]:
        """The same context with other deps, for a node that wraps another."""
        twin: Context[Any] = copy.copy(self)
        twin._deps = deps
        return twin

    def with_prefix(self, prefix: str) -> Context[D_co]:
        """The same context with `prefix/` before each key, for code that shares a node with other code."""
        twin = copy.copy(self)
        twin._prefix = f"{self._prefix}{prefix}/"
        return twin

    def _prefixed(self, key: str) -> str:
        """`key` after any prefix. A bad key is left for the attempt to report."""
        return self._prefix + key if self._prefix and key and isinstance(key, str) else key

    @property
    def durable(self) -> bool:
        """Whether the run's store outlives this process."""
        return self._attempt.session.durable

    @overload
    def effect(
        self,
        key: str,
        fn: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        idempotent: bool = False,
        read_only: bool | None = None,
        retry: BaseRetrying | None = None,
        **kwargs: Any,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def effect(
        self,
        key: str,
        fn: Callable[..., T],
        /,
        *args: Any,
        idempotent: bool = False,
        read_only: bool | None = None,
        retry: BaseRetrying | None = None,
        **kwargs: Any,
    ) -> Coroutine[Any, Any, T]: ...
    def effect(
        self,
        key: str,
        fn: Callable[..., Any],
        /,
        *args: Any,
        idempotent: bool = False,
        read_only: bool | None = None,
        retry: BaseRetrying | None = None,
        **kwargs: Any,
    ) -> Coroutine[Any, Any, Any]:
        """Call `fn(*args, **kwargs)`, sync or async, and journal its result.

        When the node runs again the result comes from the journal, decoded by `fn`'s return
        annotation. After an error or an interruption, it runs again only if it is `idempotent`, if
        the error shows that it did not take place, or if a person says so. One that is `read_only`
        changes nothing, and so is idempotent.
        """
        attempt, key = self._attempt, self._prefixed(key)
        if callable(key):
            attempt.misuse('gives ctx.effect no key. Write ctx.effect("name", fn, x).')
        if not callable(fn):
            attempt.misuse(
                f"gives ctx.effect({key!r}) no function. Write (key, fn, x), not (key, fn(x))."
            )
        if problem := policy_problem(retry):
            attempt.misuse(f"has an effect, {key!r}, that {problem}")
        if read_only is not None and _has_read_only_parameter(fn):
            attempt.misuse(
                f"gives ctx.effect({key!r}) read_only=, which its function takes too. To pass it "
                "on, write functools.partial(fn, read_only=...). To mark the effect, wrap the function."
            )
        fn, args, kwargs = unwrapped(fn, args, kwargs)

        def work(aside: Aside) -> Awaitable[Any]:
            scoped = _by_name.get()
            effect = partial(
                EffectCall,
                attempt,
                key,
                partial(fn, *args, **kwargs),
                self._deps,
                aside,
                idempotent=idempotent,
                read_only=bool(read_only),
                by_name=scoped[1] if scoped and scoped[0] is attempt.session else None,
            )
            return attempt.guarded(effect).run(retry)

        return attempt.begin("effect", key, work)

    @overload
    def ask(
        self,
        key: str,
        prompt: str,
        *,
        answer: type[T],
        about: Any = None,
        responder: Responder | None = None,
        timeout: Delay | None = None,
        check: Callable[[Any], object] | None = None,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def ask(
        self,
        key: str,
        prompt: str,
        *,
        answer: Any,
        about: Any = None,
        responder: Responder | None = None,
        timeout: Delay | None = None,
        check: Callable[[Any], object] | None = None,
    ) -> Coroutine[Any, Any, Any]: ...
    def ask(
        self,
        key: str,
        prompt: str,
        *,
        answer: Any,
        about: Any = None,
        responder: Responder | None = None,
        timeout: Delay | None = None,
        check: Callable[[Any], object] | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Pause the run until it has an answer of type `answer`.

        `about` is JSON data to show with the prompt. A `responder`, sync or async, is tried before
        pausing: it returns the answer, or None to leave the question open. With no answer by the
        `timeout`, this raises `TimeoutError`. If `check` raises a `ValueError` on an answer, the
        question stays open.
        """
        attempt, key = self._attempt, self._prefixed(key)
        return attempt.begin(
            "ask",
            key,
            partial(
                ask, attempt, self._plan, key, prompt, answer, about, responder, timeout, check
            ),
        )

    def sleep(self, key: str, delay: Delay) -> Coroutine[Any, Any, None]:
        """Wait for seconds, a `timedelta` or an aware `datetime`. The run holds no process meanwhile."""
        key = self._prefixed(key)
        return self._attempt.begin("sleep", key, partial(sleep, self._attempt, key, delay))

    @overload
    def receive(
        self, name: str, type: type[T], *, timeout: Delay | None = None
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def receive(
        self, name: str, type: Any, *, timeout: Delay | None = None
    ) -> Coroutine[Any, Any, Any]: ...
    def receive(
        self, name: str, type: Any, *, timeout: Delay | None = None
    ) -> Coroutine[Any, Any, Any]:
        """The oldest unread event of that name, as `type`. Raises `TimeoutError` at the `timeout`."""
        attempt = self._attempt
        key = attempt.next_key(name) if isinstance(name, str) else name
        return attempt.begin("receive", key, partial(receive, attempt, key, name, type, timeout))

    async def receive_new(self, name: str, type: type[T], *, fresh: bool = False) -> list[T]:
        """The unread events of that name, oldest first. It never waits.

        With `fresh`, those that came before the run last stopped stay unread.
        """
        since = self._attempt.session.record.went_on_at if fresh else -inf
        return await receive_new(self._attempt, name, type, since)

    def call(
        self, key: str, graph: Child[S], state: S, *, deps: Any = None, quiet: bool = False
    ) -> Coroutine[Any, Any, S]:
        """Run a child graph inside this run's journal, and give its final state.

        It gets `deps`, else those that it is bound to, else this node's. If it is `quiet`, what
        it emits goes to nobody.
        """
        attempt, key = self._attempt, self._prefixed(key)
        if not hasattr(graph, "deps_for"):
            attempt.misuse(
                f"gives ctx.call({key!r}) no graph. Write (key, graph, state), "
                "or for an agent, agent.call(ctx, key, query)."
            )

        async def work(aside: Aside) -> Any:
            child_deps = attempt.guarded(lambda: graph.deps_for(deps, self._deps))
            is_bound = deps is None and child_deps is not self._deps
            child_deps = attempt.session.hooks.deps_of_child(graph, child_deps, is_bound)
            if not isinstance(child_deps, Maker):
                return await self._run_child(
                    attempt, key, graph.plan, state, child_deps, quiet, aside
                )
            async with child_deps.made(self.tags, attempt.session.invoke) as made:
                return await self._run_child(attempt, key, graph.plan, state, made, quiet, aside)

        return attempt.begin("call", key, work)

    def effects_of(self, key: str) -> list[Effect]:
        """The irreversible effects that the child `key` has had, or may have, even if it failed."""
        return [effect for child in self._children(key) for effect in child.binding_effects()]

    def states_of(self, key: str) -> list[dict[str, Any]]:
        """The last state of the child `key` and of each child below it, as JSON that must not be edited."""
        return [scope.state for child in self._children(key) for scope in child.walk()]

    def _children(self, key: str) -> list[Scope]:
        return self._attempt.step.activity.children.get(self._prefixed(key), [])

    def outcome_of(self, key: str) -> Literal["done", "refused", "failed", "in_doubt"] | None:
        """How the last try of this visit's effect `key` ended, or None if it has not begun."""
        attempt, key = self._attempt, self._prefixed(key)
        # A replay makes none of the calls that lost a race.
        recorded = attempt.session.hooks.recorded(attempt.scope, attempt.step).effects.get(key, ())
        tries = attempt.step.activity.effects.get(key) or [e for e in recorded if e.lost_race]
        return max(tries, key=lambda effect: effect.seq).outcome if tries else None

    def has_asked(self, key: str) -> bool:
        """Whether the question `key` has been put in this visit, whether or not it has an answer."""
        return self._prefixed(key) in self._attempt.step.activity.asked

    @contextmanager
    def doubts_by_name(self, earlier: Collection[str] = ()) -> Iterator[None]:
        """For calls that a model chose: within this block, at any depth, a doubt holds for any arguments.

        A person is asked before an irreversible effect if an earlier visit left one of its name in
        doubt, or if its name is among those that `earlier` runs did.
        """
        attempt = self._attempt
        token = _by_name.set((attempt.session, ByName(attempt.step.events, earlier)))
        try:
            yield
        finally:
            restore(_by_name, token)

    @property
    def top_state(self) -> Mapping[str, Any]:
        """The state of the run's own graph as JSON, from any depth, as its last step left it."""
        state: Mapping[str, Any] = self._attempt.session.record.top.state
        return state

    def race(self, **branches: Awaitable[Any]) -> Coroutine[Any, Any, tuple[Any, Any]]:
        """The name and the value of the first branch to finish. It takes whatever `gather` does.

        A losing question is withdrawn, and a losing event stays unread. A losing irreversible effect
        that is under way finishes first. If the first to end raises, so does this.
        """
        attempt = self._attempt
        wrong = [name for name, branch in branches.items() if not isinstance(branch, Awaitable)]
        if wrong or not branches:
            what = f"the branch {wrong[0]}, which cannot be awaited" if wrong else "no branches"
            attempt.misuse(
                f"gives ctx.race {what}. Write "
                'ctx.race(paid=ctx.receive("paid", str), late=ctx.sleep("late", 60)).'
            )
        key = attempt.next_key(" or ".join(sorted(branches)))
        return attempt.begin("race", key, lambda _: Race(attempt, key, branches).run())

    def gather(
        self, *awaitables: Awaitable[T], limit: int | None = None
    ) -> Coroutine[Any, Any, list[T]]:
        """Run effects, questions, children or coroutines side by side, at most `limit` at a time.

        Results come in order. If one fails or pauses, the finished work of the others is kept.
        """
        if limit is not None and limit < 1:
            self._attempt.misuse(f"calls ctx.gather with limit={limit}. Give 1 or more, or None.")
        for branch in awaitables:
            if not isinstance(branch, Awaitable):
                self._attempt.misuse(
                    f"gives ctx.gather a {type(branch).__name__}. Write ctx.gather(*branches)."
                )
        return self._attempt.gather(awaitables, limit)

    def emit(self, data: Any) -> None:
        """Send `data` to the run's stream and listener as a `Progress` event. Only served runs store it."""
        attempt = self._attempt
        session = attempt.session
        if self.is_heard and not attempt.is_echo():
            if session.progress:
                session.progress.put(
                    attempt.scope.number, data, attempt.emit_place(), session.secrets
                )
            session.publish(
                Progress(
                    run_id=session.run_id,
                    seq=len(session.record.events),
                    at=session.hooks.now(),
                    scope=attempt.scope.number,
                    node=attempt.step.node,
                    data=data,
                    path=tuple(key for _, key in attempt.scope.address),
                )
            )

    def idempotency_key(self, key: str) -> str:
        """A value to pass to an effect, by which an outside service spots repeats.

        It stays the same, in later visits too, until that call is done or every try was refused.
        """
        attempt, key = self._attempt, self._prefixed(key)
        issued = attempt.session.issued_keys.setdefault(attempt.scope.number, {})
        carried = carried_key(attempt.session.record, attempt.scope, attempt.step, key)
        return issued.setdefault(key, carried or attempt.identify("idempotency", key))

    def redact(self, text: str) -> str:
        """`text` without the keys that this process knows, for putting outside text into state."""
        return redact(text, self._attempt.session.secrets)

    async def invoke(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a sync or async function without blocking other runs. Nothing is journaled."""
        return await self._attempt.session.invoke(fn, *args, **kwargs)


def _has_read_only_parameter(fn: Callable[..., Any]) -> bool:
    is_bound = isinstance(fn, partial) and "read_only" in fn.keywords
    if not (is_bound or isinstance(fn, ManagedEffect)):
        with suppress(ValueError, TypeError):  # some functions written in C have no signature
            return "read_only" in inspect.signature(fn).parameters
    return False
