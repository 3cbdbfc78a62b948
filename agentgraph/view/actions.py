"""What a run did to the outside, and whether two calls are the same."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from agentgraph.journal.rules import Call
from agentgraph.journal.steps import Effect, Mark, Question, Scope, Step
from agentgraph.state.patch import Path
from agentgraph.support.agent_keys import HAND_OVER
from agentgraph.support.secrets import MASK, masked
from agentgraph.view.conversation import is_agent, is_approval, is_shown, kind_of, reply_of
from agentgraph.view.wording import json_line, one_line, place

Json = dict[str, Any]
Ignore = Mapping[str, Collection[str]]
"""By an action's name, the arguments that do not count, such as `summary` or `address.note`."""
Fill = Callable[[Json], Json]
"""Gives a call's arguments as its function would get them: converted, and with defaults."""
ABSENT: Any = object()
_KEY = "<idempotency key>"
_HIDDEN = (MASK, "**********")  # the second is how pydantic writes a secret
_TRANSFER = "transfer_to_"


@dataclass(frozen=True, slots=True)
class Action:
    """A `call` that may change something, a `handoff`, a request for `approval`, or a `question`.

    `arguments` is JSON. `within` has the names of the child graphs that it was made in.
    """

    kind: Literal["call", "handoff", "approval", "question"]
    name: str
    arguments: Json
    within: tuple[str, ...] = ()
    # Hashes of the arguments' real values, and which function was called: see `EffectStarted`.
    digests: tuple[str, ...] = field(default=(), compare=False, repr=False)
    function: str | None = field(default=None, compare=False, repr=False)
    holder: str | None = field(default=None, compare=False, repr=False)

    def as_json(self) -> Json:
        """Its kind, name, arguments and place."""
        return {name: getattr(self, name) for name in ("kind", "name", "arguments", "within")}

    def __str__(self) -> str:
        if self.kind == "question":
            return json_line(self.arguments["prompt"])
        given = (f"{name}={json_line(value, 60)}" for name, value in self.arguments.items())
        return one_line(f"{self.name}({', '.join(given)})", 200)


def action_of_call(scope: Scope, call: Effect | Call, within: tuple[str, ...] = ()) -> Action:
    """An effect of `scope`, recorded or about to begin, without its idempotency keys."""
    arguments, is_tool = call.arguments, _is_tool(scope, call)
    if is_tool and list(arguments) == ["arguments"] and isinstance(arguments["arguments"], dict):
        arguments = arguments["arguments"]
    elif call.keys:
        text = json.dumps(arguments)
        for key in call.keys.values():
            text = text.replace(key, _KEY)
        arguments = json.loads(text)
    return Action(
        "handoff" if is_tool and call.name.startswith(_TRANSFER) else "call",
        call.key if call.name == "<lambda>" else call.name,
        arguments,
        within,
        tuple(filter(None, [call.digest, call.alias, call.request])),
        call.function,
        call.holder,
    )


def action_of_question(step: Step, question: Question, within: tuple[str, ...] = ()) -> Action:
    """A question of `step`. An approval has the arguments as the model sent them, and no call id."""
    if not is_approval(question):
        about = {} if question.about is None else {"about": question.about}
        asked = {"prompt": question.prompt, **about}
        return Action("question", question.key, asked, within, (question.id,))
    name, arguments = question.about["tool"], question.about["arguments"]
    # What the person saw may have a default such as the time, which is new in each run.
    for check in step.activity.effects.get(f"validate {question.key}", ()):
        with suppress(ValueError):
            if isinstance(sent := json.loads(check.arguments["arguments"]), dict):
                return Action("approval", name, masked(sent, []), within, (check.digest,))
    return Action("approval", name, arguments, within)


def _is_tool(scope: Scope, call: Effect | Call) -> bool:
    return call.key.removeprefix(HAND_OVER).partition(":")[0] == call.name and is_agent(scope.shape)


def call_differences(
    then: Action, now: Action, ignore: Ignore | None = None, fill: Fill | None = None
) -> list[Path]:
    """The arguments in which two calls of one name differ. It is empty if they are the same call.

    Idempotency keys do not count, nor what `ignore` names, nor what is equal after `fill`. An empty
    path stands for what no argument shows: another object's method, or a closure's other values.
    """
    found: list[Path] = []
    if set(then.digests).isdisjoint(now.digests):
        ignored = [name.split(".") for name in (ignore or {}).get(now.name, ())]
        for path in _unlike(then.arguments, now.arguments, []):
            names = [part for part in path if isinstance(part, str)]
            if not any(names[: len(prefix)] == prefix for prefix in ignored):
                found.append(path)
    if found and fill:
        # Only where the calls differ as sent, since a default may be random.
        filled = fill(then.arguments), fill(now.arguments)
        found = [path for path in found if not _agree_at(path, *filled)]
    return found or ([] if _is_same_function(then, now) else [[]])


def _unlike(then: Any, now: Any, path: Path) -> Iterator[Path]:
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then | now:
            yield from _unlike(then.get(name, ABSENT), now.get(name, ABSENT), [*path, name])
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from _unlike(pair[0], pair[1], [*path, index])
    elif _KEY in (then, now) and all(v is ABSENT or isinstance(v, str) for v in (then, now)):
        return  # runs of formats 1 and 2 do not say which argument is a key
    elif then != now or isinstance(then, bool) != isinstance(now, bool):
        yield path
    elif isinstance(then, str) and any(mask in then for mask in _HIDDEN):
        yield path  # two masks may hide two values


def _agree_at(path: Path, then: Json, now: Json) -> bool:
    one, other = value_at(then, path), value_at(now, path)
    return one is not ABSENT and not any(_unlike(one, other, path))


def value_at(value: Any, path: Path) -> Any:
    """What is at `path` in JSON, or `ABSENT`."""
    for part in path:
        try:
            value = value[part]
        except (LookupError, TypeError):
            return ABSENT
    return value


def _is_same_function(then: Action, now: Action) -> bool:
    """True unless the two are known to differ. A test's deps may be of another class and module."""
    if then.holder and now.holder and then.holder.partition(":")[2] != now.holder.partition(":")[2]:
        return False
    # A `function` is a dotted name, then a digest of the values that its closure captured.
    (one, _, captured), (other, _, captures) = (
        (action.function or "").partition(" ") for action in (then, now)
    )
    return captured == captures or one.split(".")[-3:] != other.split(".")[-3:]


class Change(NamedTuple):
    """The first place in which a case parts from its recording.

    It would have done `now` where the recording has `then`, and either may be None. `paths` are the
    arguments that differ, if the two have one name.
    """

    then: Action | None
    now: Action | None
    paths: list[Path]

    @property
    def title(self) -> str:
        """A few words that changes of the same kind share."""
        then, now, paths = self
        if now is None or then is None:
            action = now or then
            assert action is not None
            noun = "hand-off" if action.kind == "handoff" else action.kind
            return f"{action.name}: {f'new {noun}' if now else f'{noun} left out'}"
        if then.name != now.name:
            return f"{now.name} in the place of {then.name}"
        if paths == [[]]:
            return f"{now.name}: another object, or other captured values"
        if paths:
            return f"{now.name}: {', '.join(dict.fromkeys(map(self._how, paths)))}"
        if then.kind != now.kind:
            return f"{now.name}: {'needs' if now.kind == 'approval' else 'skips'} approval"
        return f"{now.name}: made in {' > '.join(now.within) or 'the top graph'}"

    def _how(self, path: Path) -> str:
        assert self.then and self.now
        before, after = value_at(self.then.arguments, path), value_at(self.now.arguments, path)
        name = ".".join(part for part in path if isinstance(part, str))
        if all(type(value) in (int, float) for value in (before, after)):
            return f"{'higher' if after > before else 'lower'} {name}"
        return f"{'masked' if before == after else 'other'} {name}"

    def __str__(self) -> str:
        then, now, paths = self
        if now is None:
            assert then is not None
            return f"It would not have {_VERBS[then.kind]} {then}."
        if then is None:
            recorded = "nothing"
        elif paths and all(paths):
            values = [(path, value_at(then.arguments, path)) for path in paths]
            is_plain = len(now.arguments) == 1 and paths == [list(now.arguments)]
            recorded = ", ".join(
                f"no {place(path)}"
                if value is ABSENT
                else f"{'' if is_plain else f'{place(path)}='}{json_line(value, 60)}"
                for path, value in values[:5]
            )
        else:
            recorded = f"{'a request for ' * (then.kind == 'approval')}{then}"
        return f"It would have {_VERBS[now.kind]} {now}, recorded {recorded}."


_VERBS = {"call": "called", "handoff": "called", "approval": "asked to call", "question": "asked"}


@dataclass(eq=False)
class Placed:
    """An effect or a question, and where in its run it was made.

    `trail` has a step and its call for each graph from the top down, and whether that call was in
    a branch. It `is_expected` unless it lost a race, or was a response to an error that is past.
    """

    mark: Effect | Question
    scope: Scope
    within: tuple[str, ...]
    trail: tuple[tuple[Step, Mark, bool], ...]
    is_expected: bool

    @property
    def step(self) -> Step:
        """The step that made it."""
        return self.trail[-1][0]

    @property
    def is_tool(self) -> bool:
        """Whether it is an agent's call of a tool."""
        return isinstance(self.mark, Effect) and _is_tool(self.scope, self.mark)

    @property
    def is_action(self) -> bool:
        """False for reads, model calls, timers, events, breakpoints and doubts."""
        mark = self.mark
        if isinstance(mark, Question):
            return mark.waits_for == "person" and not mark.in_doubt
        if mark.read_only or not mark.idempotent:
            return not mark.read_only
        # Formats 1 and 2 mark an agent's own effects only as idempotent.
        is_model = mark.name == "model" and (
            reply_of(mark) or kind_of(mark, mark.arguments) == "model"
        )
        return not is_model and (is_shown(mark) or self.is_tool)

    @cached_property
    def action(self) -> Action:
        """It as an `Action`, which is also how a read is compared."""
        if isinstance(self.mark, Question):
            return action_of_question(self.step, self.mark, self.within)
        return action_of_call(self.scope, self.mark, self.within)

    def precedes(self, other: "Placed") -> bool:
        """Whether it came before `other`, and not by the chance of two branches."""
        if self.mark.seq >= other.mark.seq:
            return False
        for (step, call, is_aside), (its_step, its_call, is_too) in zip(
            self.trail, other.trail, strict=False
        ):
            if call is not its_call:
                return not (step is its_step and is_aside and is_too)
        return True


def placed_in(top: Scope, runs_alone: Callable[[str], bool] = bool) -> list[Placed]:
    """Every effect and question of a run, at any depth, in the journal's order.

    An agent makes each tool call in a branch, yet in order if the tool of that name `runs_alone`.
    """
    found: list[Placed] = []

    def add(scope: Scope, within: tuple[str, ...], above: Any, is_expected: bool) -> None:
        for step in scope.visits:
            marks: list[Effect | Question | Scope] = [*step.effects, *step.questions]
            for mark in (*marks, *step.children):
                is_call = is_agent(scope.shape) and not isinstance(mark, Question)
                is_in_order = is_call and runs_alone(mark.key.partition(":")[0])
                trail = (*above, (step, mark, mark.aside is not None and not is_in_order))
                if isinstance(mark, Scope):
                    add(mark, (*within, mark.shape.name), trail, is_expected and mark.expected)
                else:
                    found.append(Placed(mark, scope, within, trail, is_expected and mark.expected))

    add(top, (), (), True)
    return sorted(found, key=lambda placed: placed.mark.seq)
