"""Reuse, raise, run or ask: what becomes of a call when a node comes to it."""

# A node runs again from its top after a pause, a crash or an error, and a graph can loop back to
# it. An effect that is not `idempotent` is irreversible, and each try of it has one of four outcomes.
#
#   done      It returned.                                          The same call is reused.
#   refused   Its error shows that it did not take place.           The same call runs.
#   failed    Any other error.                                      A person is asked.
#   in doubt  It was cut off, or its error says that it may have.   A person is asked.
#
# 1. Done is done. Within a visit, the key is the effect's identity. The same arguments get the
#    recorded result, and other arguments are a question for a person.
# 2. A call that failed or is in doubt is never made again without a person. The same call is the
#    same key, in that visit or after an error edge, or the same function and arguments under any
#    key. Where a model chooses the calls, a doubt holds for any arguments.
# 3. Replay first. Nothing new and irreversible begins while the node has recorded calls or answers
#    ahead of it. A visit that an error edge ended has lost its edits, so a later one asks as well.
# 4. An idempotent effect that sends an idempotency key is irreversible too, but for one thing: the
#    same request may go again under the same key.
# 5. What a replaced turn of the thread did is never done again without a person.
#
# Why they hold. The intent is on disk before the call begins, so every try that may have taken
# place is in the record. A second try then comes under the same key in the same visit (1 and 2),
# under another key in the same visit (2, or 3 since the first was passed over), or in a later visit
# (2 and 3, unless the first was done and left its state to say so). Each time the verdict is "ask",
# and the fold lets one answer pay for one start. So only a person can make anything happen twice.
#
# Why they are quiet. Unchanged, deterministic code comes to the same calls with the same arguments,
# which are reused. A refusal is no obstacle to anything, a failure none to other arguments, and a
# call that is done none to a poll.
#
# Two more rules keep the wrong call from being made at all: a run belongs to its code
# (`engine/drift.py`), and a reply that was cut off is not used.

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Activity, Effect, Question, Scope, Step
from agentgraph.journal.suspects import Site, Suspects, sign_of, site_of
from agentgraph.state.codec import Codec
from agentgraph.support.text import shorten

Verdict = tuple[Literal["reuse", "raise", "run", "ask"], Any]
Ahead = Mapping[str, bool]
"""The recorded calls that a node has not come to again, and whether each holds a person's answer."""
Objects = Mapping[Effect, tuple[object, ...]]
"""The `objects` of the calls that this process made and that are not done."""


class ByName(NamedTuple):
    """Doubts that hold for any call of their name: those from `before` an event, and `earlier` runs'."""

    before: int
    earlier: Collection[str]


class Doubt(NamedTuple):
    """Why a call is held up, what a person should see, and the effect that is in its way."""

    story: str
    about: dict[str, Any]
    suspect: Effect | None = None


@dataclass(slots=True)
class Call:
    """An effect that a node wants, or a child. `result` stores its value.

    `arguments` is JSON by parameter name. A child's `digest` is the number of the scope that was
    given the same state, if any. `objects` are what its function is bound to or has captured, and
    the fields from `function` to `request` are those of `EffectStarted`.
    """

    kind: Literal["effect", "call"]
    key: str
    name: str
    digest: str
    arguments: dict[str, Any]
    result: Codec
    idempotent: bool = False
    alias: str | None = None
    read_only: bool = False
    is_bookkeeping: bool = False  # read_only, and it stays inside the process
    function: str | None = None
    holder: str | None = None
    keys: dict[str, str] = field(default_factory=dict)
    request: str | None = None
    objects: tuple[object, ...] = ()
    by_name: ByName | None = None
    replaced_run: str | None = None  # one that has made this call, and that this run stands for
    invoke: "partial[Any] | None" = None  # its first argument is the function

    @property
    def is_irreversible(self) -> bool:
        """Whether a repeat could do harm."""
        return not self.idempotent or bool(self.keys)


def decide(
    record: Record, scope: Scope, step: Step, call: Call, ahead: Ahead, objects: Objects
) -> Verdict:
    """What to do about `call`, with what that takes.

    To reuse: the effect or child. To raise: the failure. To ask: the `Doubt`, or None if that has
    been asked already.
    """
    activity, key = step.activity, call.key
    same: Effect | None = None
    if call.kind == "call":
        for child in activity.children.get(key, ()):
            if str(child.number) == call.digest:
                failure = child.current and child.current.activity.gave_up
                return ("raise", failure) if failure else ("reuse", child)
    elif same := activity.effect(key, call.digest, call.alias):
        if same.status == "done":
            return "reuse", same
        if same.status == "failed":
            return "raise", same.error
    if (call.kind, key) in activity.doubts:
        return "ask", None

    if call.kind == "call":
        if any(child.binding_effects() for child in activity.children.get(key, ())):
            about: dict[str, Any] = {"child": call.name, "arguments": call.arguments}
            return "ask", Doubt("already had effects, and is now given another state", about)
    elif call.is_irreversible:
        site = site_of(scope, step)
        for earlier, where in _obstacles(record.suspects, site, activity, call, same, objects):
            if not _is_safe_repeat(earlier, call, is_same_effect=not where):
                return "ask", _doubt(earlier, where, _stale_keys(record.suspects, site, call))
        if call.by_name and call.name in {*call.by_name.earlier} - record.suspects.weighed:
            about = {"effect": call.name, "arguments": call.arguments, "earlier_run": True}
            return "ask", Doubt("may or may not have taken place in an earlier run", about)
        if call.replaced_run and not same:
            about = {"effect": call.name, "arguments": call.arguments}
            about["replaced_run"] = call.replaced_run
            return "ask", Doubt("was already made by a turn that has been replaced", about)

    is_new = same is None if call.is_irreversible else key not in activity.effects
    # An idempotent effect repeats no harm, but may be just what a person has refused.
    if (
        is_new
        and ahead
        and not call.is_bookkeeping
        and (passed := [at for at, answers in ahead.items() if answers or call.is_irreversible])
    ):
        return "ask", _passing_over(activity, call, passed, ahead)
    return "run", None


def recorded_calls(activity: Activity) -> dict[str, bool]:
    """What is `Ahead` of a node as it begins to run again."""
    ahead: dict[str, bool] = {}
    for label, _, mark in activity.marks():
        if isinstance(mark, Scope):
            answers = any(q.answered for step in mark.every_step() for q in step.questions)
            binds = bool(mark.binding_effects())
        else:
            answers = isinstance(mark, Question) and mark.answered
            binds = isinstance(mark, Effect) and mark.is_binding
        if mark.expected and (answers or binds):
            ahead[label] = answers
    for doubt in activity.questions:
        if doubt.in_doubt and doubt.answered and doubt.answer != "fail":
            ahead.pop(doubt.about.get("passed_over"), None)  # a person let the node go past it
    return ahead


def carried_key(record: Record, scope: Scope, step: Step, name: str) -> str | None:
    """The idempotency key that an earlier visit left open, unless a person has given that call up."""
    sender = record.suspects.open_keys.get((*site_of(scope, step), name))
    if sender is None or any(
        q.in_doubt and q.answered and q.answer != "fail" and name in q.about.get("new_keys", ())
        for q in step.questions
    ):
        return None
    return sender.keys[name]


def key_of_same_request(record: Record, activity: Activity, call: Call) -> str | None:
    """The idempotency key of an earlier try, for a call whose key the engine chooses."""
    same = activity.effect(call.key, call.digest)
    tries = [same] if same else record.suspects.like(call.name, [call.request])
    return next((e.keys.get("") for e in tries if e.holder == call.holder), None)


def _obstacles(
    suspects: Suspects,
    site: Site,
    activity: Activity,
    call: Call,
    same: Effect | None,
    objects: Objects,
) -> Iterator[tuple[Effect, str]]:
    """The earlier effects that `call` may be a repeat of, each with words for where it was."""
    same_key = activity.effects.get(call.key, ())
    for earlier in same_key:
        if earlier.risk or (earlier.status == "done" and not same):
            yield earlier, ""
    if (left := suspects.left.get((*site, call.key))) and (left.is_irreversible or not same):
        yield left, " in an earlier visit"
    for sender in suspects.senders_of(site, call.keys).values() if call.keys else ():
        if sender.name == call.name:
            yield sender, " in an earlier visit"
    if call.name in suspects:
        signs = call.digest, call.alias, call.request, sign_of(call.arguments)
        for earlier in suspects.like(call.name, (*signs, *call.keys.values())):
            is_apart = earlier not in same_key and not (same and _are_twins(same, earlier))
            if is_apart and _is_same_function(earlier, call, objects):
                yield earlier, f" as {earlier.key!r}"
    if call.by_name:
        for earlier in suspects.left.values():
            if earlier.in_doubt and earlier.seq < call.by_name.before:
                has_its_name = earlier.name == call.name != "<lambda>"
                if has_its_name or (earlier.function and _is_same_function(earlier, call, objects)):
                    yield earlier, " in an earlier visit"


def _are_twins(own: Effect, other: Effect) -> bool:
    """Whether two calls were under way together, so that neither repeats the other."""
    return own.seq < other.seq < own.try_ended or other.seq < own.seq < other.try_ended < inf


def _is_same_function(earlier: Effect, call: Call, objects: Objects) -> bool:
    """True unless the two are known to differ."""
    if earlier.function not in (None, call.function):
        return False
    then, now = objects.get(earlier), call.objects
    if then and now:
        return len(then) == len(now) and all(map(_is_same_object, then, now))
    # Names say nothing unless they are from the same deps, or are both those of tools.
    source, _, name = (earlier.holder or "").partition(":")
    return not (call.holder or "").startswith(f"{source}:") or call.holder == f"{source}:{name}"


def _is_same_object(then: object, now: object) -> bool:
    return then is now or (isinstance(now, dict | list | set | tuple | BaseModel) and then == now)


def _is_safe_repeat(earlier: Effect, call: Call, is_same_effect: bool) -> bool:
    """Whether the service will know `call` for a repeat of `earlier`, by its idempotency key."""
    if not call.idempotent:
        return False
    if not earlier.is_irreversible:  # in an earlier visit, it is one whose keys were not stored
        return is_same_effect or not call.keys
    return earlier.keys == call.keys and (is_same_effect or earlier.request == call.request)


def _stale_keys(suspects: Suspects, site: Site, call: Call) -> list[str]:
    """The names of the keys that `call` has from another request, and must not be sent with."""
    senders = suspects.senders_of(site, call.keys)
    return [name for name, sender in senders.items() if sender.request != call.request]


def _doubt(earlier: Effect, where: str, stale_keys: list[str]) -> Doubt:
    about: dict[str, Any] = {"effect": earlier.name, "arguments": earlier.arguments}
    if earlier.status == "done":
        story = f"already ran{where or ' with other arguments'}"
        about["result"] = earlier.result
    elif earlier.risk == "failed":
        story = f"failed{where} with an error that does not show whether it took place"
        about["error"] = shorten(str(earlier.errors[-1]), 300)
    else:
        story = f"may or may not have taken place{where}"
    if stale_keys:
        story += ", and now has other arguments, which would get a new idempotency key"
        about["new_keys"] = stale_keys
    return Doubt(story, about, earlier)


def _passing_over(activity: Activity, call: Call, passed: list[str], ahead: Ahead) -> Doubt:
    # One answer excuses one call, so questions that are open together each name another.
    named = {doubt.about.get("passed_over") for doubt in activity.doubts.values()}
    label = next((label for label in passed if label not in named), passed[0])
    story = f"is new, and the node has passed over {label}, which it reached before it stopped"
    if unread := next((other for other in passed if ahead[other] and other != label), None):
        story += f", and has not read the answer in {unread}"
    subject = "child" if call.kind == "call" else "effect"
    return Doubt(story, {subject: call.name, "arguments": call.arguments, "passed_over": label})
