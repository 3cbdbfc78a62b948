"""Who is calling, what is theirs, and what they may do."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from hashlib import sha256
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json

from agentgraph import Failure, GraphError, Question, Run, RunInfo
from agentgraph.engine.progress import KEEP_PROGRESS
from agentgraph.stores.base import CALLER
from agentgraph.support.functions import is_async
from agentgraph.support.text import checked_name

LONGEST_NAME = 256
log = logging.getLogger("agentgraph")


@dataclass(frozen=True)
class Caller:
    """Someone whom `authenticate` has recognised. They may start runs, and read their own.

    Each `may_` is a bool, or a sync function that gives one.

    Args:
        name: Their runs get it as the tag "caller", beside their `tags`. Both together say who
            they are, so a caller with the same name and other tags is someone else.
        may_answer: Which questions they may read and answer, in anyone's run.
        may_send: Which events they may send to their own runs.
        may_edit: Which of the calls that they may approve they may also give other arguments.
        may_cancel: Which of their own runs of a graph they may cancel. An agent's they always may.
        max_runs: The most of their runs that may be queued or running. None leaves it to the app.
    """

    name: str
    may_answer: bool | Callable[[Run[Any], Question], bool] = False
    tags: Mapping[str, str] = field(default_factory=dict)
    may_send: bool | Callable[[Run[Any], str], bool] = False
    _: KW_ONLY
    may_edit: bool | Callable[[Run[Any], Question], bool] = False
    may_cancel: bool | Callable[[Run[Any]], bool] = False
    max_runs: int | None = 50

    def __post_init__(self) -> None:
        checked_name(self.name, "A caller's name")
        for option in ("may_answer", "may_send", "may_edit", "may_cancel"):
            rule = getattr(self, option)
            if is_async(rule) if callable(rule) else rule and rule is not True:
                raise GraphError(f"A caller's {option} is a bool or a sync function, not {rule!r}.")
        if taken := {CALLER, KEEP_PROGRESS}.intersection(self.tags):
            raise GraphError(f"The app sets the tag {min(taken)!r}. Give yours another name.")
        if self.max_runs is not None and (type(self.max_runs) is not int or self.max_runs < 0):
            raise GraphError(f"A caller's max_runs is a count or None, not {self.max_runs!r}.")


def allows(rule: bool | Callable[..., bool], *about: Any) -> bool:
    """What one of a caller's rules says. Only True is a yes, and a rule that raises says no."""
    try:
        return (rule(*about) if callable(rule) else rule) is True
    except Exception as error:
        log.warning("A caller's rule raised %s, which counts as a no.", Failure.of(error))
        return False


def objection(caller: Caller, run: Run[Any], question: Question, answer: Any) -> str | None:
    """Why the caller may not give this answer, or None if they may."""
    if not allows(caller.may_answer, run, question):
        return f"You may not answer the question {question.id}."
    # Only a `Decision` has this in its schema.
    takes_decisions = b'"^arguments$"' in to_json(question.schema)
    for decision in _decisions(answer) if takes_decisions else ():
        if (arguments := decision.get("arguments")) is not None:
            if not allows(caller.may_edit, run, question):
                return "You may approve or deny this call, but not change its arguments."
            if isinstance(question.about, dict) and "arguments" in question.about:
                edited = replace(question, about=question.about | {"arguments": arguments})
                if not allows(caller.may_answer, run, edited):
                    return "You may not approve this call with those arguments."
        # It would approve later calls that the rule never sees.
        if decision.get("permanent") and caller.may_answer is not True:
            return "You may approve this call, but not all further ones. Leave out permanent."
    return None


def _decisions(answer: Any) -> Iterator[dict[str, Any]]:
    """Whatever has the form of a `Decision` in an answer, at any depth."""
    if isinstance(answer, dict) and "approved" in answer:
        yield answer
    if isinstance(answer, dict | list):
        for part in answer.values() if isinstance(answer, dict) else answer:
            yield from _decisions(part)


def owns(caller: Caller, run: Run[Any] | RunInfo) -> bool:
    """Whether this run was started with the caller's name and tags, and no others."""
    return {**run.tags, KEEP_PROGRESS: "kept"} == tags_of(caller)


def tags_of(caller: Caller) -> dict[str, str]:
    """The tags of a run that the caller starts."""
    return {**caller.tags, CALLER: caller.name, KEEP_PROGRESS: "kept"}


def scoped_name(subject: str, caller: Caller, *names: str, with_tags: bool = False) -> str:
    """A caller's key or thread, prefixed with who they are: `refund/ada,tenant=acme/17`."""
    encode = partial(quote, safe="@ ", errors="surrogatepass")
    who = encode(caller.name)
    if with_tags:
        who += "," + ",".join(f"{encode(k)}={encode(v)}" for k, v in sorted(caller.tags.items()))
    return "/".join([encode(subject), who, *map(encode, names)])


def shortened(name: str) -> str:
    """The name itself if a store can take it, and else its hash."""
    return name if len(name) <= LONGEST_NAME else sha256(name.encode()).hexdigest()
