"""What a conversation looks like in a journal: messages, model calls and tool calls."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeGuard

from agentgraph.graph.shape import Shape
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Question, Scope, Step
from agentgraph.state.copying import clone
from agentgraph.state.patch import apply
from agentgraph.support.agent_keys import hook_key_in
from agentgraph.view.status import Statuses, question_status

Kind = Literal["model", "tool", "effect"]
Json = dict[str, Any]
_SPOKEN = ("role", "text", "reasoning", "is_error", "images", "documents")
_APPROVALS = {"open": "awaits approval", "approved always": "approved"}
_MOST_EFFECTS = 8
_OF_A_CALL = {"id", "name", "arguments"}
_CHECKS = {("validate", "validate"), ("validate", "edited"), ("requires_approval", "check")}


def is_agent(shape: Shape) -> bool:
    """Whether a graph's state is a conversation."""
    return shape.summary is not None and shape.summary.input == ("messages", "first", "text")


def is_unnamed(shape: Shape) -> bool:
    """Whether this is an agent that has only its class for a name."""
    return shape.name in ("Agent", "ReActAgent") and is_agent(shape)


def is_node_tool(scope: Scope) -> bool:
    """Whether a child is the call of a tool that runs as a node."""
    return len(scope.shape.nodes) == 1 and scope.state.keys() == {"arguments", "tool_result"}


def tools_of(scope: Scope) -> tuple[str, ...]:
    """The names of an agent's tools. Any other graph has none."""
    return tuple(map(str, scope.state.get("tools", ()))) if is_agent(scope.shape) else ()


def begins_round(step: Step) -> bool:
    """Whether this step of an agent's is one in which it, or a member of its team, thinks."""
    return step.node.rpartition(".")[2] == "think"


def is_approval(question: Question) -> bool:
    """Whether a question is an agent's request to call a tool."""
    match question.about:
        case {"tool": str(), "arguments": _, "call_id": _}:
            return True
    return False


def verdict_of(record: Record, question: Question) -> str:
    """A question's status, which for an approval that has been answered is the answer."""
    status = question_status(record, question)
    return _decision(question) if status == "answered" and is_approval(question) else status


def _decision(approval: Question) -> str:
    match approval.answer:
        case {"approved": True, "permanent": True}:
            return "approved always"
        case {"approved": True} | True:
            return "approved"
    return "denied"


def is_shown(effect: Effect) -> bool:
    """False for an agent's check of the arguments that it is about to ask about."""
    return (effect.name, effect.key.partition(" ")[0]) not in _CHECKS


def shown_effects(step: Step) -> list[Effect]:
    """A step's effects, without an agent's own checks of arguments."""
    return list(filter(is_shown, step.effects))


def name_called(effect: Effect) -> str:
    """The name of an effect's function, or its key if that has none."""
    return effect.key if effect.name == "<lambda>" else effect.name


def ruling_of(effect: Effect) -> str | None:
    """What a rule of middleware changed or stopped, if this effect is its note of that."""
    key = hook_key_in(effect.key)
    is_note = key and key.rule == effect.name and not key.inner
    return f"{effect.name} {effect.arguments.get('did')}" if is_note else None


def _tool_rulings(effects: list[Effect]) -> dict[str, list[Effect]]:
    """The notes of middleware on tool calls, by the key of each call."""
    notes: dict[str, list[Effect]] = {}
    for effect in effects:
        if ruling_of(effect) and (key := hook_key_in(effect.key)) and key.method.endswith("tool"):
            notes.setdefault(key.subject.removeprefix("edited "), []).append(effect)
    return notes


def model_of(effect: Effect) -> str | None:
    """The name of the model that replied, if the journal has it."""
    name = effect.result.get("model") if reply_of(effect) else None
    return name if isinstance(name, str) and name else None


def reply_of(effect: Effect) -> dict[str, Any] | None:
    """The message that a model call returned. None for any other result."""
    match effect.result:
        case {"message": message, "finish": _} if is_message(message):
            return message
    return None


def kind_of(effect: Effect, arguments: dict[str, Any]) -> Kind:
    """Whether an effect with these arguments is a model call, a tool call or neither."""
    match arguments:
        case {"request": {"messages": [*_, last], "tool_choice": str()}} if is_message(last):
            return "model"
        case {"arguments": _, **others} if not others:
            is_named_so = effect.key.partition(":")[0] == effect.name
            if is_named_so and isinstance(tool_text(effect), str | None):
                return "tool"
    return "effect"


def is_message(value: Any) -> TypeGuard[dict[str, Any]]:
    """Whether this is the JSON of a `Message`."""
    match value:
        case {"role": str(), "text": str(), "tool_calls": list(calls)}:
            return all(isinstance(call, dict) and call.keys() >= _OF_A_CALL for call in calls)
    return False


def tool_text(effect: Effect) -> Any:
    """What a tool call gave the model, without its images and its changes to the workspace."""
    result = effect.result
    return result.get("text", result) if isinstance(result, dict) else result


class ArgumentReader:
    """Gives effects' arguments in turn. `Effect.arguments` would apply every earlier patch anew."""

    def __init__(self) -> None:
        self._newest: dict[Effect, Any] = {}  # of each chain of patches
        self._copied = set[int]()  # what a run inherits is shared, and may be a long history

    def read(self, effect: Effect) -> dict[str, Any]:
        """The arguments of `effect`. The next call may edit them in place."""
        patches = []
        link: Any = effect
        while isinstance(link, Effect) and link not in self._newest:
            patches.append(link.patch)
            link = link.base
        arguments = self._newest.pop(link) if isinstance(link, Effect) else link
        for patch in reversed(patches):
            arguments = apply(arguments, patch, self._copied)
        self._newest[effect] = arguments
        return arguments if isinstance(arguments, dict) else {}


class Refusal(NamedTuple):
    """A tool call that did not run, with what the model was told. It has no effect.

    Its `status` is `denied`, `timed out`, `refused` by middleware, or else `rejected`.
    """

    id: str
    name: str
    arguments: str
    reason: str
    status: str


def calls_by_key(message: Any) -> dict[str, dict[str, Any]]:
    """A message's calls by the key of their effect or child: `add`, then `add:2` for a second."""
    calls, counts = {}, Counter[str]()
    for call in message["tool_calls"] if is_message(message) else ():
        counts[name := call["name"]] += 1
        calls[name if counts[name] == 1 else f"{name}:{counts[name]}"] = call
    return calls


def refusals_in(scope: Scope) -> dict[Step, list[Refusal]]:
    """The calls that each step of an agent refused: denied, unknown, or with bad arguments."""
    if not is_agent(scope.shape):
        return {}
    refusals: dict[Step, list[Refusal]] = {}
    open_calls: dict[str, tuple[str, dict[str, Any]]] = {}

    def note_calls(message: Any) -> None:
        open_calls.update({call["id"]: (key, call) for key, call in calls_by_key(message).items()})

    if scope.visits and scope.visits[0].node != scope.shape.nodes[0]:  # a fork, in mid-round
        note_calls(next(reversed(first_state(scope)["messages"]), None))
    for step in scope.steps:
        changes = [c for c in step.patch if c["path"][:1] in (["messages"], ["results"])]
        for message in _messages([change.get("value") for change in changes]):
            note_calls(message)
            if message.get("is_error") and (found := open_calls.pop(message["tool_call_id"], None)):
                key, call = found
                has_run = any(effect.key == key for effect in step.effects)
                if not has_run and not any(child.route[-1] == key for child in step.children):
                    parts = call["id"], call["name"], call["arguments"], message["text"]
                    refusals.setdefault(step, []).append(Refusal(*parts, _why_not(step, key)))
    return refusals


def refusal_after(record: Record, approval: Question) -> Refusal | None:
    """Why a call did not run, if it was stopped although a person had approved it."""
    if not is_approval(approval) or _decision(approval) == "denied":
        return None
    scope = record.scopes[approval.scope]
    refusals = refusals_in(scope)
    since = (
        step for step in scope.steps if step.events > approval.seq or approval in step.questions
    )
    # A later round may use the call's id again.
    calls = (
        c for s in takewhile(lambda s: not begins_round(s), since) for c in refusals.get(s, ())
    )
    return next((call for call in calls if call.id == approval.about["call_id"]), None)


def _why_not(step: Step, key: str) -> str:
    for question in step.questions:
        if question.key == key and is_approval(question):
            if question.expired:
                return "timed out"
            if question.answered and _decision(question) == "denied":
                return "denied"
    notes = _tool_rulings(step.effects).get(key, ())
    is_refused = any(str(note.arguments.get("did")).startswith("refused") for note in notes)
    return "refused" if is_refused else "rejected"


def first_state(scope: Scope) -> Json:
    """`state_before(0)`, but sharing what the run inherits. It must not be edited."""
    state: Json = apply(scope.base, scope.prologues.get(0, []), set())
    return state


def _messages(value: Any) -> Iterator[dict[str, Any]]:
    if is_message(value):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _messages(item)


class Conversation:
    """What was said in a run and in each of its children, as the entries that the viewer lists.

    An entry has a `message`, with `calls` if it made any; or it is a system `prompt`, a `heading`,
    a `cue` that agentgraph gives the model, a `ruling` of middleware, an `ending`, or the `child` that a
    graph's step called. `step` is the index of its step, and `changed` that of the last step that
    added to it. A reply or a call has the `effect` that made it, which is the only part that is not JSON.

    The messages that the run began with are `earlier`, and are left out unless `with_history`.
    """

    def __init__(self, statuses: Statuses, with_history: bool = True) -> None:
        self._statuses = statuses
        self._with_history = with_history
        self.kinds: dict[Effect, Kind] = {}
        self.unusable: set[Effect] = set()  # the replies that an agent had to ask for again
        self.entries: dict[Scope, list[Json]] = {}
        self._system_prompts: dict[Effect, str] = {}
        self._new_messages: dict[Effect, list[Json]] = {}
        self._read_effects(statuses.record)
        for scope in reversed(statuses.record.scopes):  # children before their callers
            read = self._of_agent if is_agent(scope.shape) else self._of_graph
            self.entries[scope] = list(read(scope))

    def _read_effects(self, record: Record) -> None:
        of_agents, of_graphs = set[Effect](), set[Effect]()
        for scope in record.scopes:
            effects = (effect for step in scope.visits for effect in shown_effects(step))
            (of_agents if is_agent(scope.shape) else of_graphs).update(effects)
        reader = ArgumentReader()
        for effect in sorted(of_agents | of_graphs, key=attrgetter("seq")):
            arguments = reader.read(effect)
            self.kinds[effect] = kind = kind_of(effect, arguments)
            messages = arguments["request"]["messages"] if kind == "model" else []
            if messages and effect in of_graphs:
                self._new_messages[effect] = clone(_since_last_reply(messages))
            elif messages and is_message(messages[0]) and messages[0]["role"] == "system":
                self._system_prompts[effect] = messages[0]["text"]

    def _calls(self, step: Step, kind: Kind) -> list[Effect]:
        return [effect for effect in step.effects if self.kinds.get(effect) == kind]

    def _of_graph(self, scope: Scope) -> Iterator[Json]:
        for step in scope.visits:
            place = {"step": step.index, "changed": step.index}
            for effect in self._calls(step, "model"):
                yield from (_entry(message) | place for message in self._new_messages[effect])
                if reply := reply_of(effect):
                    yield _entry(reply) | place | {"effect": effect, "speaker": step.node}
            for child in step.children:
                if is_agent(child.shape) or self.entries[child]:
                    yield {"child": child.number} | place

    def _of_agent(self, scope: Scope) -> list[Json]:
        state, copied = first_state(scope), set[int]()
        transcript, refusals = _Transcript(self._statuses), refusals_in(scope)
        if self._with_history or scope.number:
            transcript.add_history(state)
        transcript.add_query(state)
        labels = _react_nodes(scope.shape)
        for step in scope.visits:
            transcript.step = step.index
            speaker, asked = step.node.rpartition(".")[0] or name_of(scope), self._replies(step)
            if asked and begins_round(step):
                transcript.hand_over(speaker, self._system_prompts.get(asked[0]))
            if step.effects or step.questions or step.children or step in refusals:
                transcript.follow_calls(step, self._calls(step, "tool"), refusals.get(step, ()))
            known = len(state["messages"])
            state = apply(state, step.patch, copied)
            if prologue := scope.prologues.get(step.index + 1):
                state, transcript.step = apply(state, prologue, copied), step.index + 1
            replies = (effect for effect in asked if effect not in self.unusable)
            label = labels.get(step.node)
            added: list[Json] = [*state["messages"][known:], {}]
            for message, following in pairwise(added):
                if message["role"] == "assistant":
                    more = {"speaker": speaker, "effect": next(replies, None)}
                    if label:
                        more["label"] = "action" if message["tool_calls"] else label
                    transcript.add(message, step=step.index, **more)
                elif label and (message["role"], following.get("role")) == ("user", "assistant"):
                    transcript.note(step=step.index, cue=message["text"], label="ReAct's prompt")
                else:
                    transcript.add(message, step=step.index)
            for id, result in state.get("results", {}).items():
                transcript.add_result(id, result, step.index)
        return transcript.entries + _ending(scope, self._statuses)

    def _replies(self, step: Step) -> list[Effect]:
        """The model calls in which an agent speaks. Those that it had to repeat become `unusable`."""
        # A key with a prefix is that of a call by middleware or by a prompt.
        calls = [
            e for e in self._calls(step, "model") if "/" not in e.key and "summary" not in e.key
        ]
        for effect, following in pairwise(calls):
            if following.key.startswith(f"{effect.key.partition(':')[0]}:"):  # as in `model:2`
                self.unusable.add(effect)
        return calls


def _react_nodes(shape: Shape) -> dict[str | None, str]:
    """The nodes in which ReAct puts a cue before each reply, with what such a reply is."""
    finals = [edge for edge in shape.edges if edge.label == "finalAnswer"]
    nodes = (node for node in shape.nodes if finals and node.rpartition(".")[2] == "finalize")
    return {**dict.fromkeys(nodes, "answer"), **{edge.source: "thought" for edge in finals}}


def name_of(scope: Scope) -> str:
    """The name of a scope's graph. A sub-agent that has none goes by the key of its call."""
    return scope.key if scope.number and is_unnamed(scope.shape) else scope.shape.name


class _Transcript:
    """An agent's entries so far. A tool's result goes with its call, and `step` is the step at hand."""

    def __init__(self, statuses: Statuses) -> None:
        self._statuses = statuses
        self._speaker = ""
        self.entries: list[Json] = []
        self.step = 0
        self._calls: dict[str, tuple[Json, Json]] = {}  # by id: the call, and its entry
        self._round: dict[str, str] = {}  # the ids of the latest calls, by their effects' keys

    def note(self, **entry: Any) -> None:
        self.entries.append(entry | {"changed": self.step})

    def add_history(self, state: Json) -> None:
        """Add the messages that came before the query, for want of the journals of their turns."""
        if (state.get("thread") or {}).get("earlier"):
            self.note(heading="Older messages were trimmed, and are not here", earlier=True)
        messages, index = state["messages"][: state["first"]], 0
        while index < len(messages):
            if note := _note_on_replaced_turns(messages, index):
                cue = "\n".join(message["text"] for message in note[:-1] if message["text"])
                self.note(cue=cue, label="Note to the model", earlier=True)
            else:
                self.add(messages[index], earlier=True)
            index += len(note) or 1

    def add_query(self, state: Json) -> None:
        """Add the query, and in a fork what followed it before the fork's first step."""
        for message in state["messages"][state["first"] :]:
            self.add(message, step=0)
        if state.get("thread") and state["first"] >= len(state["messages"]):
            self.note(heading="Its message steered an earlier turn, which answered it")

    def hand_over(self, speaker: str, prompt: str | None) -> None:
        """If `speaker` did not speak last, say so and show its system prompt."""
        if speaker == self._speaker:
            return
        if self._speaker:
            self.note(heading=f"{self._speaker} hands over to {speaker}")
        if prompt:
            self.note(step=self.step, prompt=prompt, speaker=speaker)
        self._speaker = speaker

    def add(self, message: Json, **more: Any) -> None:
        if message["role"] == "tool" and (id := message.get("tool_call_id")) in self._calls:
            self.add_result(id, message, more.get("step"))
            return
        self.note(**_entry(message), **more)
        if message["tool_calls"]:
            entry = self.entries[-1]
            self._round = {key: call["id"] for key, call in calls_by_key(message).items()}
            for made, call in zip(message["tool_calls"], entry["calls"], strict=True):
                self._calls[made["id"]] = call, entry

    def add_result(self, id: str, message: Json, step: int | None) -> None:
        result = _spoken(message)
        if id not in self._calls or result == self._calls[id][0].get("result"):
            return
        call = self._change(id, result=result)
        if message.get("is_error") and step is None:  # only its own turn knows whether it ran
            call["status"] = "error"

    def follow_calls(self, step: Step, tools: list[Effect], refusals: Iterable[Refusal]) -> None:
        """Give the latest calls their approvals, rulings, effects and children from `step`.

        A ruling on a model call gets an entry of its own.
        """
        tool_effects = {effect.key: effect for effect in tools}
        approvals = {q.about["call_id"]: q for q in step.questions if is_approval(q)}
        children = {child.route[-1]: child for child in step.children}
        rulings, unrun = _tool_rulings(step.effects), {r.id: r.status for r in refusals}
        for key, id in self._round.items():
            call = self._calls[id][0]
            parts: Json = {}
            if question := approvals.get(id):
                verdict, answer = verdict_of(self._statuses.record, question), question.answer
                parts["approval"] = _APPROVALS.get(verdict, verdict)
                parts["by"] = question.answered_by
                parts["edited"] = answer.get("arguments") if isinstance(answer, dict) else None
            if key in rulings:
                parts["rulings"] = [*call.get("rulings", ()), *map(ruling_of, rulings[key])]
            if id in unrun and unrun[id] != parts.get("approval"):
                parts["status"] = unrun[id]
            if key in tool_effects:
                parts["effect"] = tool_effects[key]
            if key in children:
                parts |= self._of_child(children[key])
            if parts:
                self._change(id, step=step.index, **parts)
        of_calls = {note for notes in rulings.values() for note in notes}
        for effect in step.effects:
            if (ruling := ruling_of(effect)) and effect not in of_calls:
                self.note(step=step.index, ruling=ruling)

    def _of_child(self, child: Scope) -> Json:
        """What to say of a call that is an agent, a graph or a node. An agent's talk has its calls."""
        status = "in doubt" if self._statuses.has_doubt(child) else self._statuses[child]
        kind = "Agent" if is_agent(child.shape) else "Tool" if is_node_tool(child) else "Graph"
        effects = [
            (name_called(effect), self._statuses.of_effect(effect))
            for step in (child.visits if kind != "Agent" else ())
            for effect in shown_effects(step)
        ]
        effects.sort(key=lambda effect: effect[1] == "done")
        shown = {"status": status != "done" and status, "did": effects[:_MOST_EFFECTS]}
        return {"child": child.number, "kind": kind, **shown}

    def _change(self, id: str, **parts: Any) -> Json:
        call, entry = self._calls[id]
        call |= parts
        entry["changed"] = self.step
        return call


def _note_on_replaced_turns(messages: list[Json], index: int) -> list[Json]:
    """The messages of such a note, if one begins at `index`. Trimming may have taken its first.

    A thread makes up all four: a user's message, a call, its result and a reply.
    """
    start = index + (messages[index]["role"] == "user")
    match messages[start : start + 3]:
        case [{"tool_calls": [{"name": "list_withdrawn_calls"}]}, {"is_error": False}, _]:
            return messages[index : start + 3]
    return []


def _entry(message: Json) -> Json:
    calls = [
        {"name": call["name"], "arguments": call["arguments"]} for call in message["tool_calls"]
    ]
    return {"message": _spoken(message)} | ({"calls": calls} if calls else {})


def _spoken(message: Json) -> Json:
    """The parts of a message that are shown, but for its calls."""
    return {name: clone(part) for name in _SPOKEN if (part := message.get(name))}


def _since_last_reply(messages: list[Any]) -> list[Json]:
    newest_first = filter(is_message, reversed(messages))
    return [*takewhile(lambda message: message["role"] != "assistant", newest_first)][::-1]


def _ending(scope: Scope, statuses: Statuses) -> list[Json]:
    """The entry that says why an agent gave no answer, if it failed or reached its limit."""
    last, status = scope.current or scope.steps[-1], statuses[scope]
    error = status == "failed" and next(reversed(last.failures), statuses.record.error)
    if not error and status != "no answer":
        return []
    text = str(error) if error else "It reached max_iterations with no answer."
    return [{"ending": text, "step": last.index, "changed": last.index}]
