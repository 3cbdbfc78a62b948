"""`tool`: a function, with what a model needs to call it and what the agent needs to know."""

from __future__ import annotations

import functools
import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    overload,
)

from agentgraph.api.graph import Graph
from agentgraph.engine.context import Context
from agentgraph.engine.nesting import inside
from agentgraph.errors import GraphError
from agentgraph.models.base import ToolSpec
from agentgraph.support.functions import is_async, layers_of, name_of
from agentgraph.support.retrying import policy_problem
from agentgraph.tools.docstrings import docstring_of, read_docstring
from agentgraph.tools.graphs import Delegate, GraphParameters, graph_function, node_graph
from agentgraph.tools.origin import Origin, origin_of
from agentgraph.tools.signature import CallSite, FromDeps, IdempotencyKey, Predicate, Signature
from agentgraph.tools.workspace import Workspace

if TYPE_CHECKING:
    from tenacity import BaseRetrying

P = ParamSpec("P")
R = TypeVar("R")
Approval = Literal["never", "once", "always"]
OnTimeout = Literal["ask", "tell"]
LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")

_LONGEST_NAME = 64


class ToolOptions(TypedDict, total=False):
    """See `tool`."""

    name: str | None
    description: str | None
    parameters: Any
    example: Mapping[str, Any] | None
    requires_approval: Approval | Callable[..., Any]
    approval_timeout: float | timedelta | None
    on_timeout: OnTimeout
    idempotent: bool
    read_only: bool
    retry: BaseRetrying | None
    timeout: float | None
    as_node: bool
    final: bool
    parallel: bool


class Tool(Generic[P, R]):
    """What `tool` returns. Calling it calls the function, unless that would skip an approval.

    It takes the options of `tool`.
    """

    def __init__(self, fn: Callable[P, R], **options: Unpack[ToolOptions]) -> None:
        known = ToolOptions.__annotations__
        if unknown := [option for option in options if option not in known]:
            raise TypeError(f"A tool has no option {unknown[0]!r}. It takes {', '.join(known)}.")
        self._is_of_class = isinstance(fn, classmethod)
        if isinstance(fn, classmethod):
            fn = fn.__func__
        if not callable(fn):
            raise GraphError(
                f"A tool is a function, not {fn!r}. Pass the function itself, "
                "and any option by keyword, as in tool(fn, description=...)."
            )
        if inner := _wrapped_tool(fn):
            raise GraphError(
                f"A wrapper around the tool {name_of(inner)!r} would lose its options. Wrap its "
                f"function, {name_of(inner)}.fn, and apply tool(...) last, as the topmost decorator."
            )
        self.fn = fn
        self._options = options
        name, description = options.get("name"), options.get("description")
        parameters, example = options.get("parameters"), options.get("example")
        self.name = self.__name__ = name_of(fn) if name is None else name
        self.__doc__ = docstring_of(fn)
        self.requires_approval = options.get("requires_approval", "never")
        self.approval_timeout = options.get("approval_timeout")
        self.on_timeout = options.get("on_timeout", "ask")
        self.read_only = options.get("read_only", False)
        self.idempotent = options.get("idempotent", False) or self.read_only
        self.retry = options.get("retry")
        self.timeout = options.get("timeout")
        self.as_node = options.get("as_node", False)
        self.final = options.get("final", False)
        self.parallel = options.get("parallel", False)
        self._refuse(self._option_problem(parameters, example))
        self._signature = Signature(fn, self.name)
        self.uses_workspace = self._signature.uses_workspace
        self.uses_key = self._signature.uses_key
        self.delegates = self._signature.delegates or self.as_node
        self._refuse(self._child_problem())
        self.graph = node_graph(self.name, self.retry, self.timeout) if self.as_node else None
        # Parameters that are given outright take nothing from the docstring, so it keeps its entries.
        names = self._signature.hidden | (self._signature.shown if parameters is None else set())
        summary, entries = read_docstring(self.__doc__ or "", names)
        self.parameters = self._signature.parameters(parameters, example, entries)
        self.deps_types = [*self._signature.deps_types.values()]
        self.deps_types += (wanted for wanted in self._signature.context_deps if wanted is not Any)
        self.predicate: Predicate | None = None
        if callable(self.requires_approval):
            passed = None if self.parameters.names is None else self.parameters.passes
            self.predicate = Predicate(self.requires_approval, self.name, passed, self._signature)
        self.description = summary if description is None else description
        self.spec = ToolSpec(self.name, self.description, self.parameters.schema)

    def _refuse(self, problem: str | None) -> None:
        if problem:
            raise GraphError(f"The tool {self.name!r} {problem}")

    def _option_problem(self, parameters: Any, example: Any) -> str | None:
        """What is wrong with its options, whatever its function is."""
        approval, timeout = self.requires_approval, self.timeout
        if not (isinstance(self.name, str) and LEGAL_NAME.fullmatch(self.name)):
            return (
                "needs a name of 1 to 64 letters, digits, _ or -. Give one with tool(fn, name=...)."
            )
        if not callable(approval) and approval not in get_args(Approval):
            return f'has requires_approval={approval!r}. Use "never", "once" or "always", or a function.'
        if self.on_timeout not in get_args(OnTimeout):
            return f'has on_timeout={self.on_timeout!r}. Use "ask" or "tell".'
        if self.on_timeout == "tell" and timeout is None:
            return 'has on_timeout="tell" but no timeout. Give it one.'
        if self.approval_timeout is not None and (
            approval == "never" or not isinstance(self.approval_timeout, int | float | timedelta)
        ):
            return "has an approval_timeout. That is seconds or a timedelta, and needs requires_approval."
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            return f"has the timeout {timeout!r}. Give a positive number of seconds."
        if parameters is not None and example is not None:
            return "has both parameters and an example. Give one."
        if example is not None and not isinstance(example, Mapping):
            return 'needs a dict of arguments as its example, such as {"a": 0}.'
        return policy_problem(self.retry)

    def _child_problem(self) -> str | None:
        """What is wrong with its options, given whether it runs as a child."""
        is_idempotent = self.idempotent and not self.read_only
        if self._signature.delegates and (self.retry or self.timeout or is_idempotent):
            return (
                "is a graph or an agent. Set retry and timeout on its nodes or tools, and "
                "idempotent on its effects or tools."
            )
        if self._signature.context_deps and not self.as_node:
            return (
                "takes a Context. For the deps alone, annotate that parameter as Deps[...]. To use "
                "ctx, write @tool(as_node=True), and make each call to the outside a ctx.effect, "
                "since the body then runs again on resuming."
            )
        if self.as_node and not (self._signature.context_deps and is_async(self.fn)):
            return "runs as a node, so write it as an async def that takes ctx: Context[...]."
        if self.as_node and (is_idempotent or self.uses_key or self.on_timeout == "tell"):
            return (
                "runs as a node, so only its effects are protected. Mark those idempotent, take "
                "keys from ctx.idempotency_key, and leave out on_timeout."
            )
        if self.parallel and (not self.delegates or self.uses_workspace):
            return (
                "cannot be parallel. That is for an agent, a graph, or a tool that runs as a node "
                "with no workspace. Tools that are read_only run side by side too."
            )
        return None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.requires_approval != "never" and (place := inside.get()):
            place.refuse(
                f"calls the tool {self.name!r} as a plain function, which would skip its approval. "
                f"Give it to an agent, or approve with ctx.ask and call {self.name}.fn."
            )
        return self.fn(*args, **kwargs)

    @functools.cached_property
    def origin(self) -> Origin:
        """Which function this is, in terms that hold in any process."""
        return origin_of(self.fn)

    def __get__(self, instance: Any, owner: type | None = None) -> Tool[..., R]:
        """On a method, the tool of the bound method."""
        instance = owner if self._is_of_class else instance
        if instance is None or not self._signature.is_method:
            return self
        return Tool(self.fn.__get__(instance, owner), **self._options)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def prepare(
        self,
        values: Mapping[str, Any],
        workspace: Workspace | None,
        site: CallSite,
        deps: Any = None,
        idempotency_key: str | None = None,
    ) -> Callable[[], R]:
        """The call of the function on validated arguments."""
        key = idempotency_key and IdempotencyKey(idempotency_key)
        supplies = {Workspace: workspace, IdempotencyKey: key, CallSite: site, FromDeps: deps}
        return self._signature.bind(values, supplies | {Context: site.ctx})


@overload
def tool(
    fn: Graph[Any, Any], *, input: Sequence[str] | None = None, **options: Unpack[ToolOptions]
) -> Tool[..., Any]: ...
@overload
def tool(fn: Delegate, **options: Unpack[ToolOptions]) -> Tool[..., Any]: ...
@overload
def tool(fn: Callable[P, R], **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(
    fn: ToolLike | None = None,
    *,
    input: Sequence[str] | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Make a tool of a function, sync or async. Also a decorator; a bare function is a tool too.

    So is an agent or a graph, which runs as a child: its approvals and tokens are the caller's.

    Args:
        name, description: For the model. By default, the function's name and docstring.
        parameters: A pydantic model, a JSON schema, or a name, type and description for each
            argument. By default they come from the signature and docstring.
        input: For a graph, the fields with a default that the model may set, as for `Served`.
        example: Arguments to take the types from, such as `{"a": 0, "b": 0}`.
        requires_approval: `never`, `always`, or `once`, which lets a person approve all further
            calls in the run or thread. Or a function of some of the arguments that says whether.
        approval_timeout: How long a person has to approve a call, after which it does not run.
        on_timeout: After a timeout, `ask` a person at once, or `tell` the model.
        idempotent: It is safe to run again after an interruption.
        read_only: It changes nothing, so it is idempotent, runs beside others of its kind, and
            cannot begin an irreversible effect.
        retry: A `tenacity.Retrying`.
        timeout: Seconds for each attempt.
        as_node: It takes a `ctx` and runs as a node does, so only its effects are protected.
        final: Its result is the run's answer.
        parallel: For an agent, a graph or a node: neighbouring calls of such tools run side by side.
    """
    has_parameters = any(options.get(name) is not None for name in ("parameters", "example"))
    if input is not None and (has_parameters or not isinstance(fn, Graph)):
        raise GraphError(
            "input= names fields of a graph's state. Write tool(graph, input=[...]), "
            "with no parameters or example."
        )
    if fn is None:
        return functools.partial(tool, **options)
    if inspect.ismethod(fn) and isinstance(fn.__func__, Tool):  # @classmethod, from Python 3.13 on
        fn = fn.__func__.__get__(fn.__self__)
    if isinstance(fn, Tool):
        return Tool(fn.fn, **(fn._options | options))
    if isinstance(fn, Graph):
        if not has_parameters:
            options["parameters"] = GraphParameters(fn, () if input is None else input)
        fn = graph_function(fn)
    elif isinstance(fn, Delegate):
        fn = fn.delegation()
    else:
        return Tool(fn, **options)
    fn.__name__ = legal_names([fn.__name__])[fn.__name__]
    return Tool(fn, **options)


def legal_names(names: Iterable[str], prefix: str = "") -> dict[str, str]:
    """Map each name to one that providers accept. Journals hold the result, so it never varies."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in names}
    counts = Counter(plain.values())
    for name, legal in plain.items():
        full = prefix + name
        is_shared = counts[legal] > 1 and legal != full
        # What tells this name from its neighbours may be the very part that is lost.
        if is_shared or not (full.isascii() and 0 < len(legal) <= _LONGEST_NAME):
            digest = hashlib.sha256(ascii(full).encode()).hexdigest()[:8]
            plain[name] = f"{legal[: _LONGEST_NAME - len(digest) - 1]}_{digest}"
    return plain


ToolLike = Callable[..., Any] | Graph[Any, Any] | Delegate
Tools = ToolLike | Iterable[ToolLike]


def by_name(tools: Tools) -> dict[str, Tool[..., Any]]:
    """One tool or several, bare functions too, by their names."""
    found: dict[str, Tool[..., Any]] = {}
    for given in tools if isinstance(tools, Iterable) and not isinstance(tools, str) else [tools]:
        made = given if isinstance(given, Tool) else tool(given)
        if made.name in found:
            raise GraphError(
                f"Two tools have the name {made.name!r}. Rename one with tool(fn, name=...)."
            )
        if made._signature.is_method:
            raise GraphError(
                f"The tool {made.name!r} is a method. Take it from an instance, not the class."
            )
        found[made.name] = made
    return found


def _wrapped_tool(fn: Any) -> Tool[..., Any] | None:
    return next((layer for layer in layers_of(fn) if isinstance(layer, Tool)), None)
