"""`agentgraph run` and `chat`, which start runs."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import agentgraph
from agentgraph import AgentGraphError, Graph, Store, open_store
from agentgraph.cli.options import (
    DEFAULT_STORE,
    MaxStepsOption,
    MCPOption,
    ModelOption,
    StoreOption,
    TagsOption,
    TargetArgument,
    TemporalOption,
    ThreadOption,
    command_line,
    parse_json,
    read_tags,
    read_text,
    refuse_with_workers,
    require_shared,
    stored_run,
)
from agentgraph.cli.output import ExitCode, UsageError, note, print_json, report, say
from agentgraph.cli.reports import (
    Outcome,
    RunOptions,
    Verb,
    announce_model,
    follow,
    offer_next_moves,
)
from agentgraph.targets.actions import Fork, Recover
from agentgraph.targets.target import Target, load_target, target_of

_CHAT_HELP = (
    "/retry tries the last turn again, /new forgets the history, and /quit or Ctrl-D leaves. "
    "Ctrl-C stops a turn."
)
InputArgument = Annotated[
    str | None,
    Argument(
        metavar="INPUT",
        help="An agent's query or a graph's state as JSON; @FILE reads a file and - standard input. "
        "By default, the module's DEFAULT_INPUT.",
    ),
]


def run(
    name: TargetArgument,
    argument: InputArgument = None,
    max_steps: MaxStepsOption = None,
    temporal: TemporalOption = None,
    key: Annotated[
        str | None,
        Option("--key", metavar="TEXT", help="The same key starts no second run."),
    ] = None,
    detach: Annotated[
        bool, Option("--detach", help="Leave the run to workers, and print its id.")
    ] = False,
    tags: TagsOption = None,
    pause_before: Annotated[
        list[str] | None, Option(metavar="NODE", help="Pause before this node. Repeatable.")
    ] = None,
    thread: ThreadOption = None,
    if_busy: Annotated[
        Literal["queue", "refuse", "interrupt", "steer"] | None,
        Option(help="With --thread: what to do while another turn is running."),
    ] = None,
    mcp: MCPOption = None,
    *,
    options: RunOptions,
) -> None:
    """Run a graph or an agent, and draw the run."""
    if detach or temporal is not None:
        refuse_with_workers(options.model, mcp)
    if temporal is not None:
        require_shared(options.location)
    labels: dict[str, Any] = {
        "key": key,
        "tags": read_tags(tags),
        "pause_before": pause_before or (),
    }
    target = load_target(name, options.model).with_mcp(mcp)
    if thread is not None:
        if target.agent is None:
            raise UsageError(
                f"{target.name} is a graph, and only agents have threads. Use --tag or --key."
            )
        labels |= {"thread": thread, "if_busy": if_busy or "queue"}
    elif if_busy:
        raise UsageError("--if-busy is for a turn of a thread. Add --thread.")
    given = target.default_input if argument is None else read_text(argument)
    if isinstance(target.subject, Graph):
        given = _state(target.subject, "{}" if given is None else given)
    elif not (isinstance(given, str) and given.strip()):
        raise UsageError(f'An agent needs a query, as in: agentgraph run {name} "Hello"')
    with open_store(options.location) as store:
        if temporal is None and not detach:
            options.advance(
                target, partial(target.run, given, store=store, max_steps=max_steps, **labels)
            )
        client = agentgraph.Client(store, temporal)
        id = client.submit(target.subject, given, **labels, **target.step_limit(max_steps))
        if temporal is None:
            target.record_origin(id, store)
        elif not detach:
            outcome = follow(client, id, 0, options.location)
            if target.agent and outcome.status == "done":  # only its code can parse its output
                outcome = Outcome(target.load(id, store=store))
            options.conclude(outcome, options.here, via=["--temporal", temporal])
    if options.as_json:
        print_json({"id": id})
    else:
        say(id)


def _state(graph: Graph[Any, Any], given: Any) -> Any:
    """The state that JSON text stands for. A `DEFAULT_INPUT` may also be a state or a dict."""
    if not isinstance(given, str):
        return given
    fields = ", ".join(graph.state_type.model_fields)
    advice = f"Give a JSON object with the fields of {graph.state_type.__name__} ({fields})"
    try:
        data = parse_json(given)
    except ValueError as error:
        raise UsageError(f"The input is not JSON: {error}. {advice}, or @FILE.") from None
    if not isinstance(data, dict):
        raise UsageError(f"The input is not a JSON object. {advice}.")
    return graph.plan.drafts.whole.decode(data)


def chat(
    name: TargetArgument,
    after: Annotated[
        str | None, Option(metavar="RUN", help="Go on with the conversation of this stored run.")
    ] = None,
    thread: ThreadOption = None,
    mcp: MCPOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
) -> None:
    """Talk with an agent. Each turn is a stored run."""
    if thread is not None and after is not None:
        raise UsageError("A thread goes on from its last turn. Give --thread or --after, not both.")
    if after is None:
        target = load_target(name, model)
    else:
        with stored_run(location, after) as (store, info):
            target, after = target_of(info, name, model), info.id
    target = target.with_mcp(mcp)
    conversation = _Chat(target, location, after, thread)
    with target.connected(), open_store(location) as store:
        if after is not None:
            target.load(after, store=store)  # so that another graph's run is refused at once
        announce_model(target)
        code = conversation.converse(store)
    if conversation.last and store.backend.durable:
        where = ("--after", conversation.last) if thread is None else ("--thread", thread)
        command = command_line(location, "chat", name, *where, *(("--mcp", mcp) if mcp else ()))
        note(f"To go on with this chat: {command}")
    raise Exit(code)


class _Chat:
    """The turns of one conversation. `last` is the id of its latest run."""

    def __init__(
        self, target: Target, location: str, after: str | None, thread: str | None
    ) -> None:
        if target.agent is None:
            raise UsageError(f"{target.name} is a graph, and only agents chat. Use agentgraph run.")
        self._target, self._agent, self._location = target, target.agent, location
        self._agent.display = "detailed"
        self.last = self._after = after
        self._thread = thread
        self._tokens = 0

    def converse(self, store: Store) -> ExitCode:
        """Take turns until the user leaves or a run pauses."""
        worst = before = ExitCode.DONE
        for line in _lines():
            if line == "/quit":
                break
            if line == "/new" and self._thread:
                note("A thread keeps its history. Leave, and name another with --thread.")
            elif line == "/new":
                self._agent.reset()
                self.last = self._after = None
                note("The history is forgotten.")
            elif line.startswith("/") and line[1:].isalpha() and line != "/retry":
                note(f"There is no command {line}. {_CHAT_HELP}")
            elif (code := self._turn(line, store)) == ExitCode.PAUSED:
                return code
            elif not sys.stdin.isatty():  # a script sees only the exit code, which /retry can mend
                before = before if line == "/retry" else worst
                worst = code or before
        return worst

    def _retry(self, store: Store) -> Verb:
        """Go on with a last turn that failed or was stopped, or ask for another answer to it."""
        from agentgraph.agent.history_repair import state_from

        turns = store.runs(thread=self._thread, limit=1) if self._thread else []
        if (id := turns[0].id if turns else self.last) is None:
            raise UsageError("There is no turn to try again.")
        run, target = store.load(id), self._target
        if run.status != "done":
            Recover().check(run, store.info(id))
            return partial(Recover().by_code, run, target)
        if self._thread:
            state = state_from(run.state_before(0))
            said = next(one for one in reversed(state.messages) if one.role == "user")
            again = partial(target.run, said.text, images=said.images, documents=said.documents)
            return partial(again, store=store, thread=self._thread, replace=id)
        # From the model's last reply on, so that no tool's work is done again.
        at = max(
            (s.index for s in run.steps if any(e.name == "model" for e in s.effects)), default=0
        )
        return partial(Fork(at, {}).by_code, run, target)

    def _turn(self, line: str, store: Store) -> ExitCode:
        start = partial(self._target.run, line, store=store, after=self._after, thread=self._thread)
        try:
            outcome = Outcome.of(self._retry(store) if line == "/retry" else start)
        except (AgentGraphError, KeyboardInterrupt) as error:  # before the run began
            report(error)
            return ExitCode.FAILED
        run = outcome.run
        self.last = run.id
        # If neither a thread nor the agent's own history holds the run, the next turn names it.
        self._after = None if self._thread or self._agent.conversation.has(run.id) else run.id
        self._tokens = max(self._tokens + run.usage.total_tokens, self._agent.usage.total_tokens)
        if outcome.error:
            report(outcome.error)
        turn = run.usage
        note(
            f"Tokens: {turn.input_tokens:,} in, {turn.output_tokens:,} out; "
            f"{self._tokens:,} in this chat"
        )
        if run.waits:
            offer_next_moves(run, run.status, self._location)
        return outcome.exit_code


def _lines() -> Iterator[str]:
    """What the user types, until the input ends."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import_module("readline")  # gives input() its editing keys
        note(_CHAT_HELP)
    while True:
        try:
            line = input("\nYou: " if is_terminal else "").strip()
        except EOFError:
            if is_terminal:
                note()
            return
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            note(f"\n{_CHAT_HELP}")
        else:
            if line:
                yield line
