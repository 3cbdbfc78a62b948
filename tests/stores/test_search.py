"""Finding a run by its text, in every kind of store."""

import gzip
import shutil
import sqlite3
import unicodedata
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import END, Agent, Graph, GraphError, open_store
from agentgraph.stores.base import Labels, Position
from agentgraph.stores.search import has_words, search_words, searchable
from agentgraph.testing import ScriptedModel
from tests.servers import sql
from tests.view import samples
from tests.view.samples import Note, Order


def keep(note: Note) -> None:
    pass


notes = Graph(Note, {keep: END})


@pytest.fixture
def store(store):
    """On SQLite, one whose newest runs are in the index too."""
    if store.backend.name.endswith(".db"):
        with closing(sqlite3.connect(store.backend.name)) as db, db:
            db.execute("UPDATE trigrams_done SET upto = 1000000")
    return store


def found(store, text, **filters):
    return [info.id for info in store.runs(search=text, **filters)]


def test_input_output_error_and_names_are_searched_in_any_case(store):
    agent = Agent(ScriptedModel(["Grüezi, STRASSE 5.", "100% sure."]), store=store, display="off")
    first = agent.run("I am Ada.", thread="acme/42", tags={"tier": "Gold"})
    second = agent.run("Is a_b right?", thread="acme/42", key="Ticket-9")
    failed, sold = samples.failed_run(store), samples.orders.run(Order(item="lamp"), store=store)
    wanted = {
        ("i am ADA", "GRÜEZI", "gru\u0308ezi", "straße 5"): [first],
        ("a_b", "100%", "%", "_", "ticket-9"): [second],
        ("ACME/4", "gold", "tier=gold"): [second, first],
        ("refused THE conn",): [failed],
        ("receipt for lamp",): [sold],
        ("a%b", "i_am", "ada eve", '"', "\\", "lamp OR ada", "\ud800"): [],
    }
    for texts, runs in wanted.items():
        for text in texts:
            assert found(store, text) == [run.id for run in runs], text
    assert found(store, "acme", offset=1) == found(store, "ada", thread="acme/42") == [first.id]
    assert found(store, "kettle", status="done") == []


def test_every_word_is_found_in_any_order_whatever_the_accents_apostrophes_and_spaces(store):
    wanted = {
        "Ada Lovelace.": [
            "Lovelace, Ada",
            " ada \u00a0 LOVELACE ",
            "AdaLovelace",
            "(ada)",
            "love ad",
        ],
        "Jose Nunez": ["José", "Núñez;José", "\uff2aOSE"],
        "Søren Łukasz Müller": ["soren muller", "LUKASZ", "mu\u0308ller"],
        "O\u2019Brien": ["O'Brien", "obrien", "O Brien", "O\u00b4Brien"],
        "DE89 3704\u00a00044": ["de8937040044", "0044 DE89"],
        "Иван Петров, 東京都": ["петров, иван", "ИванПетров", "東京", "京"],
    }
    runs = {text: notes.run(Note(text=text), store=store).id for text in wanted}
    notes.run(Note(text="I had a damaged desk"), store=store)  # which has no "ada"
    for text, searches in wanted.items():
        for search in searches:
            assert found(store, search) == [runs[text]], search
    assert found(store, "ada") == [runs["Ada Lovelace."]]
    assert found(store, "ada jose") == found(store, "dalove") == []


def test_the_longest_search_works_and_a_longer_one_is_refused(store):
    many, long = " ".join(chr(0x4E00 + n) for n in range(500)), "ab" * 500
    ids = [notes.run(Note(text=text), store=store).id for text in (many, "ab " * 500)]
    assert [*found(store, many), *found(store, long)] == ids
    with pytest.raises(GraphError, match="at most 1,000 characters"):
        found(store, long + "c")


@given(st.text())
def test_text_that_format_2_indexed_comes_to_the_same_as_new_text(text):
    indexed = unicodedata.normalize("NFC", text.casefold())
    assert searchable(indexed) == searchable(text)


def test_a_row_says_what_it_was_about_its_error_and_its_origin(store):
    failed = samples.failed_run(store)
    fork = samples.orders.fork(failed, at=1, changes={"trouble": "none"})
    assert [(i.subject, i.problem, i.forked_from) for i in store.runs()] == [
        ("item: kettle, trouble: none, log: reserved", None, failed.id),
        ("item: kettle, trouble: broken", "ConnectionError: the bank refused the connection", None),
    ]
    store.export(fork.id, "run.jsonl")
    before = store.info(fork.id)
    store.delete(fork.id)
    assert found(store, "receipt") == []
    after = store.info(store.import_run("run.jsonl").id)
    assert (after.subject, after.forked_from) == (before.subject, before.forked_from)
    assert found(store, "receipt") == [fork.id]


def test_a_recovered_run_loses_its_error(store):
    def read(note: Note) -> None:
        note.text = Path("late.txt").read_text()

    graph = Graph(Note, {read: END})
    with pytest.raises(FileNotFoundError) as raised:
        graph.run(Note(), store=store)
    id = raised.value.run.id
    assert found(store, "late.txt") == [id]
    Path("late.txt").write_text("here now")
    graph.recover(id, store=store)
    assert (found(store, "late.txt"), found(store, "here now")) == ([], [id])
    assert store.info(id).problem is None


def test_a_search_finds_just_what_reading_every_text_would(store):
    stored = {}
    texts = st.text("aAbß%_\\\"'* -é中\0", max_size=8)

    @settings(max_examples=60)
    @given(texts, st.data())
    def check(text, data):
        stored[notes.run(Note(text=text), store=store).id] = searchable(text)
        start = data.draw(st.integers(0, len(text)))
        assert found(store, text[start:])[0] == list(stored)[-1]
        for wanted in (text[start:], text.replace(" ", ""), data.draw(texts)):
            matching = [
                id for id, words in stored.items() if has_words(words, search_words(wanted))
            ]
            assert found(store, wanted) == matching[::-1]

    check()


def test_a_run_is_found_by_what_it_left_and_not_by_what_it_replaced_or_inherited():
    store = open_store()
    counted = samples.counter.run(samples.Count(n=7770, until=7780), store=store)
    assert (found(store, "7775"), found(store, "7780")) == ([], [counted.id])
    first = samples.orders.run(Order(item="lamp", trouble="empty"), store=store)
    second = samples.orders.run(Order(item="lamp", trouble="timeout"), after=first)
    assert (found(store, "lamp"), found(store, "timeout")) == ([first.id], [second.id])


def test_runs_of_an_earlier_version_can_be_found():
    shutil.copy(Path(__file__).parents[1] / "durability/format-1/runs.db", "old.db")
    with open_store("old.db") as store:
        assert [info.subject for info in store.runs(search="SEVEN")] == ["Pay seven."]
        [done] = store.runs(status="done")
        assert found(store, store.load(done.id).state["answer"][:20]) == [done.id]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_upgrade_from_format_2_indexes_each_text_anew(kind, request):
    folder = Path(__file__).parents[1] / "durability/format-2"
    change = "UPDATE {} SET words = 'josé o''brien\n', outcome = 'de89 3704\n' WHERE run = 1"
    if kind == "sqlite":
        shutil.copy(folder / "runs.db", location := "old.db")
        with closing(sqlite3.connect(location, isolation_level=None)) as db:
            db.execute(change.format("words"))
    else:
        location = request.getfixturevalue("database")
        sql(location, gzip.decompress((folder / "postgres.sql.gz").read_bytes()).decode())
        sql(location, change.format("agentgraph.labels"))
    with open_store(location) as store:
        assert found(store, "OBrien, Jose DE893704") == [store.runs()[-1].id]
    if kind == "sqlite":
        with closing(sqlite3.connect(location)) as db:
            db.execute("DELETE FROM words")
            assert db.execute("SELECT * FROM known_trigrams").fetchall() == []
    else:
        [[index]] = sql(location, "SELECT indexdef FROM pg_indexes WHERE indexdef LIKE '%trgm%'")
        assert "replace" in index


def test_a_deleted_run_leaves_nothing_in_the_index():
    with open_store("runs.db") as store, closing(sqlite3.connect("runs.db")) as db:
        ids = [notes.run(Note(), store=store, key=f"note {n}").id for n in range(100)]
        assert db.execute("SELECT * FROM known_trigrams").fetchall()
        store.backend.delete(*ids)
        assert db.execute("SELECT * FROM known_trigrams").fetchall() == []


def test_older_and_newer_runs_are_found_alike_as_they_change_and_go():
    def add(number):
        labels = Labels(words=f"order {number % 7} of many\n")
        return backend.create(f"{number:04}", "g", None, [b"0"], running, labels)

    def sevenths(numbers):
        return [f"{number:04}" for number in reversed(numbers) if number % 7 == 3]

    running = Position("running", "a", 0, 0)
    with open_store("runs.db") as store:
        backend = store.backend
        tokens = [add(number) for number in range(200)]
        for number, token in enumerate(tokens):
            done = Position("done", None, 1, 0, outcome=f"parcel {number % 7}\n")
            backend.append(f"{number:04}", token, 1, [b"1"], done, False)
        for text in ("order 3", "parcel3", "3"):
            assert found(store, text) == sevenths(range(200))
            assert found(store, text, offset=8, limit=6) == sevenths(range(200))[8:14]

        backend.delete(*(f"{number:04}" for number in range(50, 200)))
        for number in range(300, 500):  # which get the rows of the deleted ones
            add(number)
        assert found(store, "order 3") == sevenths([*range(50), *range(300, 500)])
        assert found(store, "parcel 3") == sevenths(range(50))
