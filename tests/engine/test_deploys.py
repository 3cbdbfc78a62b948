import uuid
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from agentgraph import END, DriftError, Graph, Guard, Migration, State, node
from tests.kit import answer


def model(base=State, **fields):
    return create_model("Model", __base__=base, **fields)


def triage(state):
    return "ok"


async def review(state, ctx):
    return "yes" if await ctx.ask("refund", "Refund?", answer=bool) else "no"


def pay(state): ...


def build(state, review=review, **options):
    return Graph(
        state, {triage: {"ok": review}, review: {"yes": pay, "no": END}, pay: END}, **options
    )


class Node(BaseModel):
    children: list["Node"] = []


Ticket = model(amount=(int, 250))


def refused(graph, run, message):
    with pytest.raises(DriftError, match=message):
        answer(graph, run, True)
    with pytest.raises(DriftError, match=message):
        graph.load(run)
    assert run.store.load(run.id).events == run.events
    assert not run.store.find(run.id).owned


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (Ticket, model(total=(int, 0)), r"'amount' was removed or renamed \(new: 'total'\)"),
        (Ticket, model(), "'amount' was removed"),
        (Ticket, model(amount=(str, "")), "'amount' changed from integer to string"),
        (Ticket, model(amount=(float, 0)), "'amount' changed from integer to number"),
        (Ticket, model(amount=(int, Field(0, le=100))), "amount is invalid"),
        (Ticket, model(amount=(int, 0), who=(str, ...)), "'who' is new and has no default"),
        (model(a=(int | None, None)), model(a=(str | None, None)), "'a' changed"),
        (model(a=(list[int], [])), model(a=(list[str], [])), r"'a\[\]' changed"),
        (model(a=(Literal["x", "y"], "x")), model(a=(Literal["x"], "x")), "'a' changed"),
        (
            model(a=(list[model(BaseModel, zip=(int, 0))], [{"zip": 1}])),
            model(a=(list[model(BaseModel, code=(int, 0))], [])),
            r"'a\[\].zip' was removed",
        ),
    ],
)
def test_a_changed_field_is_refused_and_the_run_untouched(old, new, message):
    run = build(old).run(old())
    refused(build(new), run, message)
    assert answer(build(old), run, True).status == "done"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Ticket, model(amount=(int, 0), notes=(list[str], []))),
        (Ticket, model(amount=(int | None, Field(None, description="Cents")))),
        (Ticket, model(amount=(Any, None))),
        (model(a=(Literal["x"], "x")), model(a=(Literal["x", "y"], "y"))),
        (model(tree=(Node, Node())), model(tree=(Node, Node()), more=(int, 0))),
    ],
)
def test_a_harmless_change_goes_on_with_the_stored_values(old, new):
    run = answer(build(new), build(old).run(old()), True)
    assert dict(run.state).items() >= dict(old()).items()


def test_a_new_default_is_journaled_once_and_can_be_appended_to():
    New = model(
        amount=(int, 0), notes=(list[str], Field(default_factory=lambda: [uuid.uuid4().hex]))
    )
    seen = []

    def note(state):
        seen.extend(state.notes)
        state.notes.append("added")

    table = {**build(New).table, pay: note, note: END}
    run = answer(Graph(New, table), build(Ticket).run(Ticket()), True)
    assert run.path == ["triage", "review", "pay", "note"]
    assert run.store.load(run.id).state == {"amount": 250, "notes": [*seen, "added"]}


def test_a_renamed_or_removed_node_is_refused():
    run = build(Ticket).run(Ticket())
    refused(build(Ticket, node(review, name="check")), run, "node review was removed or renamed")
    refused(
        Graph(Ticket, {review: {"yes": pay, "no": END}, pay: END}), run, "node triage was removed"
    )


def test_a_new_guard_holds_for_runs_under_way():
    def screen(state):
        return "clear"

    run = build(Ticket).run(Ticket())
    table = {screen: {"clear": triage, "fraud": END}, **build(Ticket).table}
    graph = Graph(Ticket, table, guards=[Guard(screen, "clear", protects=pay)])
    refused(graph, run, r"stands at review, past Guard\(screen, 'clear', protects=pay\)")
    crossed_or_ahead = [Guard(triage, "ok", protects=pay), Guard(review, "yes", protects=pay)]
    assert answer(build(Ticket, guards=crossed_or_ahead), run, True).status == "done"


def test_migrations_run_once_each_and_in_order():
    def to_cents(state):
        state["cents"] = state.pop("amount") * 100

    first = Migration(state=to_cents, nodes={"review": "check"})
    second = Migration(state=lambda state: {"cents": state["cents"] + 1})
    Cents, check = model(cents=(int, 0)), node(review, name="check")
    one, two = (build(Cents, check, migrations=[first, second][:n]) for n in (1, 2))

    assert answer(two, build(Ticket).run(Ticket()), True).state.cents == 25001
    run = one.resume(build(Ticket).run(Ticket()), {})
    assert one.resume(run, {}).state.cents == 25000
    run = two.resume(run, {})
    refused(one, run, "has had 2 migrations")
    run = answer(two, run, True)
    assert (run.state.cents, run.path) == (25001, ["triage", "check", "pay"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state, "amount is invalid: Extra inputs"),
        (lambda state: {"cents": "250"}, "cents is invalid"),
        (lambda state: state["nothing"], "a migration raised KeyError"),
    ],
)
def test_a_migration_that_does_not_fit_is_drift(edit, message):
    graph = build(model(cents=(int, 0)), migrations=[Migration(state=edit)])
    refused(graph, build(Ticket).run(Ticket()), message)


def test_a_migration_can_retire_a_node_that_the_run_has_left():
    graph = Graph(
        Ticket,
        {review: {"yes": pay, "no": END}, pay: END},
        migrations=[Migration(nodes={"triage": None})],
    )
    assert answer(graph, build(Ticket).run(Ticket()), True).status == "done"


def test_a_new_guard_is_not_met_by_an_edge_that_an_earlier_visit_used_up():
    def pay(state):
        return "again"

    def screen(state):
        return "clear"

    rows = {screen: {"clear": review}, review: {"yes": pay, "no": END}}
    old = Graph(Ticket, {**rows, pay: {"again": review}})
    new = Graph(
        Ticket, {**rows, pay: {"again": screen}}, guards=[Guard(screen, "clear", protects=pay)]
    )
    run = answer(old, old.run(Ticket()), True)
    refused(new, run, "stands at review, past Guard")


def test_a_run_after_one_that_was_loaded_under_newer_code_stores_its_whole_state():
    New = model(amount=(int, 0), notes=(list[str], ["new"]))
    done = answer(build(Ticket), build(Ticket).run(Ticket()), True)
    loaded = build(New).load(done)
    run = build(New).run(loaded.state, after=loaded)
    assert run.store.load(run.id).state == {"amount": 250, "notes": ["new"]}
