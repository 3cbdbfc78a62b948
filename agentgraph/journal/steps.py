"""What the fold makes of events: steps, with their effects, questions and children."""

from collections.abc import Callable, Iterator, Reversible, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from math import inf
from typing import Any, Literal, TypeVar, cast

from agentgraph.graph.shape import Shape
from agentgraph.journal.events import Aside, RaceBranch, RaceDecided, Source
from agentgraph.journal.failure import Failure
from agentgraph.journal.outcomes import ErrorOutcome
from agentgraph.journal.usage import NOTHING, Usage, total_cost
from agentgraph.state.copying import clone
from agentgraph.state.details import Details
from agentgraph.state.patch import Patch, apply

_VERBS = {"person": "ask", "clock": "sleep", "event": "receive"}
T = TypeVar("T")
Address = tuple[tuple[int, str], ...]


class Sparse(Sequence[T]):
    """A list of which only some items are `known`. To read another is a `KeyError`, never a gap."""

    __slots__ = ("_length", "known")

    def __init__(self, length: int, known: dict[int, T]) -> None:
        self._length = length
        self.known = known

    @classmethod
    def of(cls, length: int, known: dict[int, T]) -> list[T]:
        """One to stand in the place of a list that is only read and appended to."""
        return cast("list[T]", cls(length, known))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        places = range(self._length)[index]
        return [self.known[i] for i in places] if type(places) is range else self.known[places]

    def append(self, item: T) -> None:
        """Add an item at the end."""
        self.known[self._length] = item
        self._length += 1


def known(items: list[T]) -> Reversible[T]:
    """The items of a list, or of a `Sparse` those that it has."""
    return items.known.values() if isinstance(items, Sparse) else items


def label_of(verb: str, key: str) -> str:
    """A call of `ctx`, as the journal, errors and questions name it."""
    return f"ctx.{verb}({key!r})"


def _showing(*names: str) -> Callable[[Any], str]:
    """A `__repr__` with only the fields that tell a reader which one this is."""
    return lambda self: (
        f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"
    )


@dataclass(slots=True, eq=False, kw_only=True)
class Mark:
    """Something that a node did through `ctx`, and should come to when it runs again.

    `seq`, `ended` and `failed_at` are places in the journal. It stops being `expected` if it was the
    node's response to an error that may not come again, or if it `lost_race`.
    """

    seq: int = 0
    aside: Aside = None
    expected: bool = True
    ended: int | None = None
    failed_at: int | None = None
    lost_race: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Effect(Mark):
    """One call to the outside. One that is `started` has not ended, and one that is `due` may run.

    `risk` is the outcome of a try that may have taken place unseen, until that is settled. One that
    `is_unseen` took place in a branch that lost a race, so the state may not show it. If its
    result `is_given`, that came from a person, and the last of its `starts` was no call.
    """

    key: str
    name: str
    digest: str
    alias: str | None
    idempotent: bool
    started: float
    patch: Patch
    base: "Effect | Any"
    status: Literal["started", "done", "failed", "due"] = "started"
    result: Any = None
    errors: list[Failure] = field(default_factory=list)
    usage: Usage | None = None
    seconds: float = 0.0
    starts: int = 0
    spent: int = 0
    outcomes: list[ErrorOutcome] = field(default_factory=list)  # one for each error
    risk: ErrorOutcome | None = None
    earlier_risk: ErrorOutcome | None = None  # as its last try began
    try_ended: float = inf  # the `seq` that ended its last try
    is_unseen: bool = False
    is_given: bool = False
    read_only: bool = False
    function: str | None = None
    holder: str | None = None
    keys: dict[str, str] = field(default_factory=dict)
    request: str | None = None
    details: Details | None = None
    cost: Decimal | None = NOTHING

    __repr__ = _showing("key", "name", "status", "result")

    @property
    def outcome(self) -> Literal["done"] | ErrorOutcome:
        """How its last try ended: `done`, `refused`, `failed` or `in_doubt`."""
        if self.status in ("done", "started"):
            return "done" if self.status == "done" else "in_doubt"
        return self.outcomes[-1] if self.outcomes else "refused"

    @property
    def is_irreversible(self) -> bool:
        """Whether a repeat could do harm. An idempotency key makes it safe under that key alone."""
        return not self.idempotent or bool(self.keys)

    @property
    def in_doubt(self) -> bool:
        """Whether it is irreversible, and nobody knows if it took place."""
        return self.risk == "in_doubt" and self.is_irreversible

    @property
    def is_suspect(self) -> bool:
        """Whether it is irreversible, and may have taken place without the node getting its result."""
        return self.is_irreversible and (self.risk is not None or self.is_unseen)

    @property
    def is_binding(self) -> bool:
        """Whether it is irreversible, and took place or may have."""
        return self.is_irreversible and (self.risk is not None or self.status == "done")

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments by parameter name, as JSON, with secrets masked."""
        patches = []
        link: Any = self
        while isinstance(link, Effect):
            patches.append(link.patch)
            link = link.base
        arguments: dict[str, Any] = clone(link)
        for patch in reversed(patches):
            arguments = apply(arguments, patch)
        return arguments

    @property
    def error(self) -> Failure | None:
        """What it raised, if that is how it ended."""
        return self.errors[-1] if self.status == "failed" else None


@dataclass(slots=True, eq=False, repr=False)
class Question(Mark):
    """Something that a node asked. Answer it by `id`, with a value that fits `schema`.

    A timer is a question that the clock answers, and an event one that may be answered in advance.
    """

    id: str
    key: str
    prompt: str
    about: Any
    node: str
    schema: dict[str, Any]
    in_doubt: str | None
    asked_at: float
    scope: int
    version: int
    waits_for: Source
    event: str | None
    deadline: float | None
    expired: bool = False
    answer: Any = None
    answered_at: float | None = None
    answered_by: str | None = None
    event_number: int | None = None  # of the event that answered it
    suspects: list[Effect] = field(default_factory=list)  # that a doubt is about
    races: tuple[RaceBranch, ...] = ()  # that it was asked in
    details: Details | None = None

    __repr__ = _showing("id", "key", "prompt", "about")

    @property
    def answered(self) -> bool:
        """Whether `answer` holds an answer."""
        return self.answered_at is not None

    @property
    def is_for_a_person(self) -> bool:
        """Whether `resume` answers it."""
        return self.waits_for in ("person", "breakpoint")

    def is_overdue(self, now: float) -> bool:
        """Whether it has a deadline that is past."""
        return self.deadline is not None and self.deadline <= now


@dataclass(slots=True, eq=False)
class Activity:
    """All that a node did through `ctx` in one visit, and each attempt that failed."""

    effects: dict[str, list[Effect]] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    children: dict[str, list["Scope"]] = field(default_factory=dict)
    asked: dict[str, list[Question]] = field(default_factory=dict)  # by the node itself
    # The question about a call in doubt, by the call's kind and key, until its answer is acted on.
    doubts: dict[tuple[str, str], Question] = field(default_factory=dict)
    races: dict[str, RaceDecided] = field(default_factory=dict)
    errors: list[Failure] = field(default_factory=list)
    culprits: list[str] = field(default_factory=list)
    gave_up: Failure | None = None
    retries: int = 0
    spent: int = 0
    recoveries: int = 0
    has_branches: bool = False  # whether any call was made aside from the node's one line of work

    def effect(self, key: str, digest: str, alias: str | None = None) -> Effect | None:
        """The effect with this key and these arguments, if it ever started."""
        for effect in self.effects.get(key, ()):
            if effect.digest == digest or (alias and effect.alias == alias):
                return effect
        return None

    def marks(self) -> Iterator[tuple[str, str, Mark]]:
        """Each effect, child and question of the node's own, after its label and key."""
        for key, effects in self.effects.items():
            yield from ((label_of("effect", key), key, effect) for effect in effects)
        for key, children in self.children.items():
            yield from ((label_of("call", key), key, child) for child in children)
        for key, questions in self.asked.items():
            yield from ((label_of(_VERBS[q.waits_for], key), key, q) for q in questions)


@dataclass(slots=True, eq=False, repr=False)
class Step:
    """One visit to one node. `events` is how many events the run had before it."""

    index: int
    node: str
    started: float
    events: int
    edge: str | None = None
    target: str | None = None
    patch: Patch = field(default_factory=list)
    error: Failure | None = None
    seconds: float = 0.0
    _activity: Activity | None = None

    __repr__ = _showing("index", "node", "edge", "patch")

    @property
    def activity(self) -> Activity:
        """The working record that the fold and the engine share."""
        if self._activity is None:
            self._activity = Activity()
        return self._activity

    @property
    def effects(self) -> list[Effect]:
        """Its effects, in the order in which their keys first started."""
        return (
            [e for same in self._activity.effects.values() for e in same] if self._activity else []
        )

    @property
    def questions(self) -> list[Question]:
        """What it asked, answered or not."""
        return list(self._activity.questions) if self._activity else []

    @property
    def children(self) -> list["Scope"]:
        """The child graphs that it called."""
        return (
            [c for same in self._activity.children.values() for c in same] if self._activity else []
        )

    @property
    def races(self) -> list[RaceDecided]:
        """Its calls of `ctx.race` that have a winner."""
        return list(self._activity.races.values()) if self._activity else []

    @property
    def failures(self) -> list[Failure]:
        """The error of each attempt that neither returned nor took an error edge."""
        return list(self._activity.errors) if self._activity else []

    @property
    def usage(self) -> Usage:
        """The tokens of its effects and children."""
        own = (effect.usage for effect in self.effects if effect.usage)
        below = (step.usage for child in self.children for step in child.visits)
        return sum([*own, *below], Usage())

    @property
    def cost(self) -> Decimal | None:
        """What those tokens cost in US dollars, or None if a model's price is not known."""
        below = (step.cost for child in self.children for step in child.visits)
        return total_cost(*(effect.cost for effect in self.effects), *below)


@dataclass(slots=True, eq=False, repr=False)
class Scope(Mark):
    """One graph's way through a run: the run's own, or that of a child.

    `state` is the JSON after the last step. `current` is the visit under way, and None at END.
    `address` is the visit and key of each call that led here, and `route` is their nodes and keys.
    """

    shape: Shape
    state: dict[str, Any]
    current: Step | None
    number: int = 0
    address: Address = ()
    steps: list[Step] = field(default_factory=list)
    # The patches that came before the step with a given index: the input, and migrations.
    prologues: dict[int, Patch] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    base: dict[str, Any] = field(default_factory=dict)
    first_shape: Shape | None = None  # if it has changed since
    route: tuple[str, ...] = ()
    arrived_by: Failure | None = None
    # What the state has beyond its JSON, and each change to that with the step that first saw it.
    details: Details = field(default_factory=dict)
    detail_changes: list[tuple[int, Patch]] = field(default_factory=list)
    counted_from: int = 0  # the first step that counts for `max_steps`
    # What `edges_taken` gave for the steps that a snapshot stands for, without repeats.
    earlier_edges: Sequence[tuple[str, str | None]] = ()

    __repr__ = _showing("current", "number", "address")

    @property
    def key(self) -> str:
        """The key that the parent's node called it by."""
        return self.address[-1][1] if self.address else ""

    @property
    def visits(self) -> list[Step]:
        """The finished steps, then the one under way."""
        return [*self.steps, self.current] if self.current else self.steps

    def edges_taken(self) -> Iterator[tuple[str, str | None]]:
        """The node and the label of each finished step, the newest first."""
        yield from ((step.node, step.edge) for step in reversed(known(self.steps)))
        yield from self.earlier_edges

    def state_before(self, index: int) -> dict[str, Any]:
        """The JSON that the step with this index was given."""
        if index == len(self.steps):
            return clone(self.state)  # type: ignore[no-any-return]
        state: dict[str, Any] = clone(self.base)
        for step in self.steps[:index]:
            state = apply(apply(state, self.prologues.get(step.index, [])), step.patch)
        return apply(state, self.prologues.get(index, []))  # type: ignore[no-any-return]

    def change_details(self, patch: Patch) -> None:
        """Apply `patch` to `details`, from the next step on."""
        self.details = apply(self.details, patch)
        self.detail_changes.append((len(self.steps), patch))

    def details_before(self, index: int) -> Details:
        """The details of the state that the step with this index was given."""
        details: Details = {}
        for first, patch in self.detail_changes:
            details = apply(details, patch) if first <= index else details
        return details

    def walk(self) -> Iterator["Scope"]:
        """This scope and all below it."""
        yield self
        for step in self.visits:
            for child in step.children:
                yield from child.walk()

    def every_step(self) -> Iterator[Step]:
        """The visits of this scope and of all below it."""
        return (step for scope in self.walk() for step in scope.visits)

    def binding_effects(self) -> list[Effect]:
        """The irreversible effects in and below it that took place, or may have."""
        return [e for step in self.every_step() for e in step.effects if e.is_binding]
