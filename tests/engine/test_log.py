"""A `Log` behaves as a list does, is stored as one, and costs a step only what it touches."""

import copy
import json
import pickle
import warnings
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from functools import reduce
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, ValidationError, create_model
from tenacity import retry_if_exception_type

from agentgraph import (
    END,
    AgentGraphWarning,
    Graph,
    GraphError,
    Log,
    State,
    StateError,
    load_run,
    node,
)
from agentgraph.models import Message
from agentgraph.testing import run_node
from tests.kit import Box, answer, only, tries

MORNING = datetime(2027, 3, 24, 8, tzinfo=ZoneInfo("Europe/Oslo"))


class Item(BaseModel):
    n: int = 0
    tags: list[str] = []
    at: datetime | None = None


def item(n):
    """Items with three kinds of details, one of which is none."""
    return [Item(n=n), Item(n=n, at=MORNING), Item(n=n, tags=[], at=None)][n % 3]


def spelt(items):
    return [(repr(one), sorted(one.model_fields_set)) for one in items]


def holding(hint, **more):
    return create_model("Held", __base__=State, items=(hint, ...), steps=(int, 0), **more)


def repeated(edit, cls, steps, **options):
    def work(state):
        edit(state)
        state.steps += 1
        return "again" if state.steps < steps else "end"

    return Graph(cls, {node(work, **options): {"again": work, "end": END}})


EDITS = [
    "s.items.append(item(j))",
    "s.items.insert(i, item(j))",
    "s.items.extend(map(item, range(abs(j) * 30)))",
    "s.items += s.items[i:j]",
    "out = s.items.pop(i)",
    "out = s.items.pop(0); out.tags.append('popped')",
    "out = s.items.pop(); out.n = 9; s.items.insert(0, out)",
    "s.items[i].tags.append('x')",
    "s.items[i].at = None",
    "s.items[i] = item(j)",
    "s.items[i:j] = [item(1), item(2)]",
    "s.items[i:j] = []",
    "s.items[::2] = s.items[::-2]",
    "s.items[i], s.items[j] = s.items[j], s.items[i]",
    "s.items[i:][0].n = j",
    "del s.items[i]",
    "del s.items[: i * 20]",
    "del s.items[i * 20 :]",
    "del s.items[i::3]",
    "s.items.remove(item(i))",
    "s.items.reverse()",
    "s.items.sort(key=lambda one: one.n % 4, reverse=i > 0)",
    "s.items.clear()",
    "s.items = s.items[i:]",
    "s.items = [one for one in s.items if one.n % 5]",
    "s.items = [item(i)] + s.items + [item(j)]",
    "out = s.items.copy(); out[i].n = j; out.pop()",
    "out = copy.deepcopy(s.items); out[i].n = j",
    "out = item(i) in s.items, s.items.count(item(j)), s.items.index(item(i))",
    "out = s.items[i:j], s.items[::-2], [*reversed(s.items)][:3], len(s.items), bool(s.items)",
    "for one in s.items: one.n += 1",
    "kept.append(s.items[i])",
    "kept.append(s.items)",
]
indexes = st.integers(-4, 4) | st.integers(-70, 70)
edits = st.lists(st.tuples(st.sampled_from(EDITS), indexes, indexes), max_size=4)


def perform(script, state, kept):
    """What each edit gave or raised."""
    results = []
    for edit, i, j in script:
        names = {"s": state, "i": i, "j": j % 9 - 4, "item": item, "copy": copy, "kept": kept}
        try:
            exec(edit, names)
            results.append(repr(names.get("out")))
        except (IndexError, ValueError) as error:
            results.append(type(error))
    return results


@pytest.mark.parametrize("kind", [Log, list])
@settings(max_examples=50)
@given(
    st.sampled_from([0, 1, 3, 66, 130]),
    st.lists(st.tuples(edits, st.sampled_from(["done", "retried", "failed"])), max_size=6),
)
def test_any_edits_give_what_they_do_to_a_list_and_failed_ones_leave_nothing(kind, size, program):
    plain, expected, results = [item(n) for n in range(size)], [], []
    for script, ending in program:
        draft = Box(items=copy.deepcopy(plain))
        results += [perform(script, draft, [])] * (2 if ending == "retried" else 1)
        plain = plain if ending == "failed" else [copy.deepcopy(one) for one in draft.items]
        expected.append(spelt(plain))
    left, kept, given_out, seen = list(program), [], [], []

    @node(retry=tries(2, retry=retry_if_exception_type(TimeoutError)))
    def work(state):
        for alias in kept:
            for one in [alias] if isinstance(alias, Item) else alias:
                one.tags.append("spoilt")
        if not left:
            seen.append(spelt(state.items))
            return "end"
        script, ending = left.pop(0)
        given_out.append(perform(script, state, kept))
        if ending == "retried":
            left.insert(0, (script, "done"))
        if ending != "done":
            raise TimeoutError if ending == "retried" else KeyError
        return "again"

    cls = holding(kind[Item])
    graph = Graph(cls, {work: {"again": work, KeyError: work, "end": END}})
    run = graph.run(cls(items=map(item, range(size))))
    assert given_out == results
    assert seen == [spelt(plain)]
    assert [spelt(run.state_before(n + 1).items) for n in range(len(program))] == expected


def test_a_long_queue_keeps_its_order_as_it_turns_either_way():
    def turn(state):
        for _ in range(700):
            if state.steps < 8:
                state.items.append(state.items.pop(0))
            else:
                state.items.insert(0, state.items.pop())
        seen.append([state.items[0], state.items[2500], state.items[-1]])

    cls, seen, plain, expected = holding(Log[int]), [], deque(range(5000)), []
    for step in range(24):
        plain.rotate(-700 if step < 8 else 700)
        expected.append([plain[0], plain[2500], plain[-1]])
    assert repeated(turn, cls, 24).run(cls(items=range(5000))).state.items == list(plain)
    assert seen == expected


def test_it_prints_compares_and_is_dumped_as_a_list():
    held = holding(Annotated[Log[Item], Field(max_length=2)])
    state = held(items=[{"n": 1}, Item()])
    log, plain = state.items, [Item(n=1), Item()]
    assert type(log) is Log
    assert (log, plain, f"{log}") == (plain, log, f"{plain}")
    assert log != tuple(plain)
    assert pickle.loads(pickle.dumps(log)) == log
    assert state.model_dump(exclude_unset=True) == {"items": [{"n": 1}, {}]}
    assert state.model_dump(include={"items": {0: {"n"}}}) == {"items": [{"n": 1}]}
    assert held.model_validate_json(state.model_dump_json(), strict=True) == state
    assert held.model_validate({"items": log}, strict=True) == state
    with pytest.raises(ValidationError, match="at most 2"):
        held(items=plain * 2)


def test_what_it_is_given_is_held_as_a_list_holds_it():
    first = Item()
    assert holding(Log[Item])(items=[first]).items[0] is first


def test_its_items_are_validated_and_its_type_is_checked():
    cls = holding(Log[int])
    with pytest.raises(StateError, match=r"Held\.items\.2 is invalid"):
        only(lambda state: state.items.append("x"), cls).run(cls(items=[1, 2]))
    with pytest.raises(GraphError, match=r"Held\.items has keys"):
        only(lambda state: None, holding(Log[dict[tuple[int, int], int]]))


@pytest.mark.parametrize(("then", "now"), [(list, Log), (Log, list)])
def test_a_field_changes_between_list_and_log_under_a_paused_run(then, now):
    calls = []

    def count(items) -> int:
        calls.append(items)
        return len(items)

    async def work(state, ctx):
        state.steps = await ctx.effect("count", count, state.items)
        await ctx.ask("ok", "Go on?", answer=bool, about=state.items[:1])
        state.items.pop(0)

    old, new = (only(work, holding(kind[Item])) for kind in (then, now))
    for mode in ("validation", "serialization"):
        assert len({str(holding(k[Item]).model_json_schema(mode=mode)) for k in (then, now)}) == 1
    run = answer(new, old.run({"items": [item(n) for n in range(4)]}), True)
    assert (type(run.state.items), run.state.steps, len(calls)) == (now, 4, 1)
    assert spelt(run.state.items) == spelt(map(item, range(1, 4)))
    assert "code_changed" not in [event.kind for event in run.events]


def test_it_goes_through_effects_answers_children_forks_replay_and_the_test_kit():
    cls = holding(Log[Item])
    child = only(lambda state: state.items.append(item(4)), cls)

    def fetch(items: Log[Item]) -> Log[Item]:
        return items[1:]

    async def work(state, ctx):
        state.items = await ctx.effect("fetch", fetch, state.items)
        state.items = (await ctx.call("child", child, cls(items=state.items))).items
        state.items += await ctx.ask("more", "More?", answer=Log[Item])

    def trim(state):
        del state.items[0]

    graph = Graph(cls, {work: trim, trim: END})
    run = answer(graph, graph.run(cls(items=map(item, range(4)))), Log([item(7)]))
    run.store.export(run.id, "run.jsonl")
    runs = [run, graph.fork(run, at=1), graph.replay(load_run("run.jsonl"))]
    assert [spelt(each.state.items) for each in runs] == [spelt(map(item, [2, 3, 4, 7]))] * 3
    given = cls(items=[item(0), item(1)])
    assert run_node(trim, given).state.items == [item(1)]
    assert len(given.items) == 2


def test_a_secret_from_deps_is_not_stored_with_a_log_that_holds_it():
    @dataclass
    class Keys:
        word: str

    async def work(state, ctx):
        await ctx.effect("send", lambda words: None, Log([ctx.deps.word]))

    run = only(work, deps=Keys).run(Box(), deps=Keys("open sesame"))
    assert run.steps[0].effects[0].arguments == {"words": ["<deps.word>"]}


work_done = []


class Counted(BaseModel):
    n: Annotated[int, AfterValidator(lambda n: work_done.append("validated") or n)]
    note: str = ""

    def __deepcopy__(self, memo=None):
        work_done.append("copied")
        return self.model_copy()


class Room(BaseModel):
    title: str = ""
    items: Log[Counted] = Log()


class FrozenRoom(Room, frozen=True):
    pass


class Tree(Room):
    branches: "list[Tree]" = []


def nested(items, depth):
    return {"branches": [nested(items, depth - 1)]} if depth else {"items": items}


def use_both_ends(items):
    items.append(Counted(n=-1))
    items[-1].note = items[0].note = f"{len(items)} {items[-2].n}"
    items.pop(0)
    items += items[-2:]
    items.insert(0, items.pop())


@pytest.mark.parametrize(
    ("hint", "wrap", "logs"),
    [
        (Log[Counted], lambda items: items, lambda value: [value]),
        (Log[Counted] | None, lambda items: items, lambda value: [value]),
        (Room, lambda items: {"items": items}, lambda room: [room.items]),
        (FrozenRoom, lambda items: {"items": items}, lambda room: [room.items]),
        (
            dict[int, Room],
            lambda items: {n: {"items": items} for n in range(3)},
            lambda rooms: [room.items for room in rooms.values()],
        ),
        (
            Tree,
            lambda items: nested(items, 5),
            lambda tree: [reduce(lambda tree, _: tree.branches[0], range(5), tree).items],
        ),
        (list[Log[Counted]], lambda items: [items] * 3, lambda value: value),
    ],
)
def test_work_at_either_end_is_the_same_at_any_length(hint, wrap, logs):
    def cost(size):
        def edit(state):
            if state.steps == 1 and not marks:
                marks.append(len(work_done))
                raise OSError
            for items in logs(state.items):
                use_both_ends(items)
            if state.steps:
                marks.append(len(work_done))

        cls, marks = holding(hint), []
        items = wrap([{"n": n} for n in range(size)])
        run = repeated(edit, cls, 6, retry=tries(2)).run(cls(items=items))
        return marks[-1] - marks[0], len(run.steps[-1].patch), len(run.events[-2].details)

    assert cost(500) == cost(50)


@pytest.mark.parametrize("kind", [list, Log])
@pytest.mark.parametrize(
    "edit",
    [
        lambda items: items.pop(0),
        lambda items: items.pop(400),
        lambda items: items.insert(1, item(5000)),
        lambda items: (items.pop(0), items.append(item(5000))),
        lambda items: (items[0].tags.append("x"), items.pop(9), items.pop(-9)),
    ],
)
def test_a_small_edit_to_many_models_stores_little(kind, edit):
    cls = holding(kind[Item])
    run = only(lambda state: edit(state.items) and None, cls).run(cls(items=map(item, range(999))))
    step, expected = run.events[-2], [item(n) for n in range(999)]
    edit(expected)
    assert len(json.dumps([step.patch, step.details])) < 400
    assert spelt(run.state.items) == spelt(expected)


def test_a_plain_list_validates_only_what_changed():
    def edit(state):
        work_done.clear()
        state.items.pop(0)
        state.items[50].n = -1
        state.items.append(Counted(n=-2))

    cls = holding(list[Counted])
    only(edit, cls).run(cls(items=[{"n": n} for n in range(200)]))
    assert work_done.count("validated") < 10


def test_details_that_go_by_index_are_read_and_carried_on():
    async def pop(state, ctx):
        await ctx.ask("ok", "Go on?", answer=bool)
        state.items.pop(0)

    graph = only(pop, holding(Log[Item]))
    run = graph.run({"items": [item(n) for n in range(6)]})
    run.store.export(run.id, "run.jsonl")
    lines = list(map(json.loads, Path("run.jsonl").read_text().splitlines()))
    trees = lines[0]["details"][".items"]["[]"]
    lines[0] |= {"format": 2, "details": {".items": {f".{i}": t for i, t in enumerate(trees) if t}}}
    Path("run.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    run = answer(graph, load_run("run.jsonl"), True)
    assert spelt(run.state_before(0).items) == spelt(map(item, range(6)))
    assert spelt(run.state.items) == spelt(map(item, range(1, 6)))


class Shelf(BaseModel):
    rows: list[dict[str, int]]


@pytest.mark.parametrize(
    ("hint", "items", "name"),
    [
        (list[dict[str, int]], [{}] * 5000, "Held.items is a list of 5,000"),
        (list[int], [0] * 100_000, "Held.items is a list of 100,000"),
        (Shelf, {"rows": [{}] * 5000}, "Shelf.rows is a list of 5,000"),
    ],
    ids=["dicts", "numbers", "nested"],
)
def test_copying_a_very_long_list_warns_once(hint, items, name):
    cls = holding(hint)
    with pytest.warns(AgentGraphWarning, match=f"{name} .* agentgraph.Log") as caught:
        repeated(lambda state: state.items, cls, 3).run(cls(items=items))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("hint", "one", "size", "edit"),
    [
        (list[dict[str, int]], {}, 5000, lambda state: None),
        (list[dict[str, int]], {}, 5000, lambda state: setattr(state, "items", [])),
        (Log[dict[str, int]], {}, 5000, lambda state: list(state.items)),
        (Any, {}, 5000, lambda state: state.items),
        (list[Message], Message("user", "a"), 100_000, lambda state: state.items),
    ],
)
def test_no_warning_where_a_log_would_not_help(hint, one, size, edit):
    cls = holding(hint)
    with warnings.catch_warnings(action="error"):
        assert repeated(edit, cls, 2).run(cls(items=[one] * size)).status == "done"
