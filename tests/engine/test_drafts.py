"""Editing a list, a log or a dict in a draft gives what editing a deep copy would."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, model_validator
from tenacity import retry_if_result

from agentgraph import END, Graph, Log, State, StateError, node
from tests.kit import tries


class Item(BaseModel):
    n: int = 0
    tags: list[str] = []


class Doc(BaseModel):
    title: str = ""
    n: int = 0
    items: list[Item] = []
    notes: dict[str, Any] = {}

    @property
    def last(self):
        return self.items[-1]

    def add(self, n):
        self.items.append(Item(n=n))


class Big(State):
    doc: Doc = Doc(n=0, items=[Item(), Item(n=1), Item()], notes={"log": [{"a": [0]}]})
    by_id: dict[int, Item] = {7: Item(), 0: Item(n=0)}
    maybe: list[Item] | None = [Item()]
    seen: set[int] = {0}
    text: str = "long " * 20
    rows: list[dict[str, Any]] = []
    items: list[Item] = []
    table: dict[str, list[int]] = {}
    words: list[str] = []


class Checked(Big):
    size: int = 0

    @model_validator(mode="after")
    def count(self):
        self.size = len(self.rows) + len(self.items)
        return self


class LoggedDoc(Doc):
    items: Log[Item] = Log()


class Logged(Checked):
    doc: LoggedDoc = LoggedDoc(n=0, items=[Item(), Item(n=1), Item()], notes={"log": [{"a": [0]}]})
    maybe: Log[Item] | None = Log([Item()])
    rows: Log[dict[str, Any]] = Log()
    items: Log[Item] = Log()
    table: dict[str, Log[int]] = {}
    words: Log[str] = Log()


EDITS = [
    "s.rows.append({'n': n, 'deep': [{'a': n}]})",
    "s.rows.extend([{'n': n}, {'n': True}])",
    "s.rows += [{'n': n}]",
    "s.rows[-1]['n'] = n",
    "s.rows[n]['deep'][0]['a'] += 1",
    "s.rows[n] = {'n': float(n)}",
    "s.rows[-9] = {}",
    "s.rows.append({'copy': dict(s.rows[0]), 'size': len(s.rows)})",
    "s.rows.append({'all': len(json.dumps([*s.rows]))})",
    "held = s.rows[0]; whole = s.rows; held['same'] = whole[0] is held and whole is s.rows",
    "s.rows[:1][0]['cut'] = n",
    "for row in s.rows: row['seen'] = n",
    "s.rows.pop()",
    "s.items.pop(0)",
    "s.items.insert(n, Item(tags=['inserted']))",
    "s.items.reverse()",
    "del s.by_id[0]",
    "s.rows = s.rows[1:]",
    "s.rows.append({}); s.rows = [{'new': n}]",
    "s.items.append(Item(n=n))",
    "s.items[n].tags.append('x')",
    "s.items[-1].n = 0",
    "s.items[n] = Item()",
    "s.items = [*s.items, Item()]",
    "s.table[f'k{n}'] = [n]",
    "s.table.setdefault(f'k{n}', []).append(n)",
    "s.table.get('k1', []).append(n)",
    "s.table['k0'] += [len(s.table)]",
    "del s.table[f'k{n}']",
    "s.words.append(str('k1' in s.table) if s.rows else 'none')",
    "s.words += [str(len(s.model_dump()['rows']))]",
    "s.words[n] += '!'",
    "s.words.append(str(s.rows if n else s.table)[:30])",
    "s.rows[-1:][0]['tail'] = s.rows[-1].get('n')",
    "s.rows[0]['deep'].append({'a': len(s.rows[0]['deep'])})",
    "s.rows[0]['deep'].append({'whole': json.dumps([*s.rows])})",
    "s.rows[0]['deep'][0] = {'held': s.rows[0]['deep'][0]}",
    "held = s.rows[0]['deep'][0]; s.rows[0] = {'deep': [held]}; held['a'] = n",
    "held = s.rows[0]['deep'][0]; s.rows[0]['same'] = list(s.rows)[0]['deep'][0] is held",
    "s.table.update({f'k{n}': [n]}, k0=[])",
    "s.table['k0'].append(len(s.table['k0']))",
    "s.table['k0'][n] += 1",
    "s.table['k0'].append(len(s.table.pop('k0')))",
    "s.doc.items.append(Item(n=n))",
    "s.doc.items.append(Item(tags=[s.doc.model_dump_json()[:30]]))",
    "s.doc.items[n].tags.append(s.doc.title)",
    "s.doc.items[n].n = len(s.doc.items)",
    "s.doc.items[n].n += 1",
    "s.doc.items += [Item()]",
    "s.doc.items.pop()",
    "s.doc.items = []",
    "s.doc.title = str(n)",
    "s.doc.n += 1",
    "s.doc.add(n)",
    "s.doc.last.tags.append('last')",
    "s.doc.notes['log'].append({'a': [n]})",
    "s.doc.notes.get('log')[0]['a'].append(n)",
    "s.doc.notes.setdefault(str(n), {}).update(n=n)",
    "s.doc.notes['seen'] = 'log' in s.doc.notes and len(s.doc.items)",
    "s.doc = type(s.doc)(items=s.doc.items[:2])",
    "s.by_id[n] = Item(tags=['new'])",
    "s.by_id[n].n = n",
    "s.by_id.setdefault(n, Item()).tags.append('x')",
    "s.by_id.pop(7)",
    "s.seen.add(n)",
    "s.seen ^= {n, 3}",
    "s.text += str(n)",
    "s.text = s.text[n:] + 'é'",
    "s.maybe = None if n else []",
    "s.maybe and s.maybe[0].tags.append('x')",
    "s.maybe is None or s.maybe.append(Item())",
    "kept.append(s.doc.items[0])",
    "kept.append(s.doc.notes['log'][0])",
    "kept.append(s.rows[0]['deep'][0])",
    "kept.append(s.rows[-1])",
    "kept.append(s.items[0])",
    "kept.append(s)",
]
CODE = {edit: compile(f"def edit(s, n, kept):\n {edit}", "edit", "exec") for edit in EDITS}
steps = st.lists(
    st.tuples(
        st.lists(st.tuples(st.sampled_from(EDITS), st.integers(0, 2)), max_size=5), st.booleans()
    ),
    max_size=6,
)


def perform(edits, state, kept):
    for edit, n in edits:
        exec(CODE[edit], names := {"json": json, "Item": Item})
        with suppress(LookupError, TypeError):
            names["edit"](state, n, kept)


def spoil(kept):
    for alias in kept:
        if isinstance(alias, Big):
            alias.rows.append({"spoilt": 1})
            alias.rows[0]["spoilt"] = alias.table["spoilt"] = [1]
            alias.doc.items.append(Item())
            alias.doc.notes["spoilt"] = alias.doc.n = 9
        elif isinstance(alias, Item):
            alias.tags.append("spoilt")
        else:
            alias["spoilt"] = 1


def unaliased(value):
    """A copy in which nothing is in two places, as in JSON."""
    if isinstance(value, BaseModel):
        return value.model_construct(value.model_fields_set.copy(), **unaliased(vars(value)))
    if isinstance(value, dict):
        return {key: unaliased(item) for key, item in value.items()}
    return list(map(unaliased, value)) if isinstance(value, list | Log) else value


def exactly(state):
    twin = copy.deepcopy(state)  # to read an item would copy it
    models = [twin.doc, *twin.items, *twin.doc.items, *twin.by_id.values(), *(twin.maybe or [])]
    return twin.model_dump_json(), [model.model_fields_set for model in models]


@pytest.mark.parametrize("cls", [Big, Checked, Logged])
@settings(max_examples=400)
@given(steps)
def test_random_edits_with_failed_attempts_and_kept_aliases(cls, program):
    first = cls(rows=[{"n": 0, "deep": [{"a": 0}]}], items=[Item()], table={"k0": [0]}, words=["a"])
    expected, plain = [], unaliased(first)
    for edits, fails in program:
        perform(edits, draft := copy.deepcopy(plain), [])
        plain = plain if fails else unaliased(cls.model_validate(dict(draft)))
        expected.append(exactly(plain))
    left, kept, seen = list(program), [], []

    def work(state):
        spoil(kept)
        seen.append(exactly(state))
        if not left:
            return "end"
        edits, fails = left.pop(0)
        perform(edits, state, kept)
        if fails:
            raise OSError
        return "again"

    run = Graph(cls, {work: {"again": work, OSError: work, "end": END}}).run(first)
    assert seen[1:] == expected == [exactly(run.state_before(n + 1)) for n in range(len(program))]


def test_a_state_that_was_kept_stays_as_it_was():
    kept = []

    def add(state):
        kept.append(state)
        state.words.append("a")
        return "again" if len(state.words) < 3 else "end"

    Graph(Big, {add: {"again": add, "end": END}}).run(Big())
    assert [len(state.words) for state in kept] == [1, 2, 3]


def test_an_invalid_item_is_named_by_its_index_and_leaves_nothing_behind():
    def add(state):
        state.words.append("fine")
        state.items.append(5)

    def look(state):
        state.rows.append({"words": len(state.words), "items": len(state.items)})

    run = Graph(Big, {add: {None: END, StateError: look}, look: END}).run(Big(items=[Item()]))
    assert "Big.items.1 is invalid" in run.steps[0].error.message
    assert run.state.rows == [{"words": 0, "items": 1}]


@pytest.mark.parametrize("cls", [Big, Logged])
def test_threads_may_share_a_draft(cls):
    def fill(state):
        def one(n):
            state.rows.append({"n": n})
            return n % 500 or list(state.rows)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(one, range(1, 2000)))

    assert len(Graph(cls, {fill: END}).run(cls()).state.rows) == 1999


def test_an_invalid_value_deep_inside_is_named_by_its_whole_path():
    def spoil(state):
        state.doc.items[2].tags.append(5)

    with pytest.raises(StateError, match=r"Big\.doc\.items\.2\.tags\.0 is invalid"):
        Graph(Big, {spoil: END}).run(Big())


def test_a_retry_on_the_label_begins_from_the_same_state():
    labels = ["again", "end"]

    @node(retry=tries(2, retry=retry_if_result(lambda label: label == "again")))
    def add(state):
        state.words.append("a")
        state.rows.append({"words": len(state.words)})
        return labels.pop(0)

    assert Graph(Big, {add: {"end": END}}).run(Big()).state.rows == [{"words": 1}]
