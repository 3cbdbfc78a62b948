"""Who is calling, and what is theirs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any
from urllib.parse import quote

from agentgraph import Question, Run
from agentgraph.engine.progress import KEEP_PROGRESS
from agentgraph.support.text import checked_name

OWNER = "caller"
_LONGEST_NAME = 256


@dataclass(frozen=True)
class Caller:
    """Someone whom `authenticate` has recognised. Their runs get their `tags`, and `name` as "caller".

    `may_answer` says which questions they may answer, in anyone's run. `may_send` says which
    events they may send to their own runs.
    """

    name: str
    may_answer: bool | Callable[[Run[Any], Question], bool] = False
    tags: Mapping[str, str] = field(default_factory=dict)
    may_send: bool | Callable[[Run[Any], str], bool] = True

    def __post_init__(self) -> None:
        checked_name(self.name, "A caller's name")


def allows(rule: bool | Callable[..., bool], run: Run[Any], about: Any) -> bool:
    """What one of a caller's rules says. Only True is a yes, which a forgotten `await` is not."""
    return (rule(run, about) if callable(rule) else rule) is True


def owns(caller: Caller, run: Run[Any]) -> bool:
    """Whether the caller started this run."""
    return run.tags.get(OWNER) == caller.name


def tags_of(caller: Caller) -> dict[str, str]:
    """The tags of a run that the caller starts."""
    return {**caller.tags, OWNER: caller.name, KEEP_PROGRESS: "kept"}


def own_name(subject: str, caller: Caller, *names: str) -> str:
    """A caller's key or thread as the store knows it, which is no other caller's."""
    whole = "/".join(
        quote(part, safe="@ ", errors="surrogatepass") for part in (subject, caller.name, *names)
    )
    return whole if len(whole) <= _LONGEST_NAME else sha256(whole.encode()).hexdigest()
