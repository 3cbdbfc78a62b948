import os
from pathlib import Path

import pytest

from agentgraph import tool
from agentgraph.graphs.map_reduce import (
    MOST_BYTES,
    Reading,
    Survey,
    graph,
    map_files,
    reduce_notes,
    take_note,
)
from agentgraph.testing import ScriptedModel, run_node

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def survey(**fields):
    """What `map_files` does, with a model whose note is the file's first line."""
    model = ScriptedModel(lambda request: request.messages[-1].text.splitlines()[1])
    result = run_node(map_files, Survey(question="What?", **fields), deps=model)
    assert "SECRET" not in repr(model.requests) + repr(result.run.events)
    return result


def test_each_matching_file_gets_a_note():
    write({"b.md": b"bee", "deep/a.md": "\ufeffé".encode(), "c.txt": b"sea"})
    result = survey(pattern="*.md")
    assert (result.edge, result.changes) == ("notes", {"notes": ["b.md: bee", "deep/a.md: é"]})


def test_hidden_files_and_keys_are_not_even_listed():
    names = [".env", "app/.env.local", "PROD.ENV", "a.env.bak", ".git/config", "a.pem", "id_rsa"]
    write(dict.fromkeys(names, b"SECRET"))
    result = survey()
    assert (result.edge, result.changes) == ("nothing", {})


def test_binary_empty_and_oversized_files_are_skipped_with_a_reason():
    full = b"x\n" * (MOST_BYTES // 2)
    write(
        {"nul": b"SECRET\0", "latin": b"SECRET\xe9", "empty": b"", "big": full + b"x", "ok": full}
    )
    state = survey().state
    assert state.notes == ["ok: x"]
    no_text = dict.fromkeys(["nul", "latin", "empty"], "no UTF-8 text")
    assert state.skipped == {"big": "over 20000 bytes", **no_text}


@needs_posix
def test_links_and_pipes_are_not_followed():
    write({"outside/file": b"SECRET", "docs/.env": b"SECRET", "docs/ok": b"fine"})
    Path("docs/soft").symlink_to(".env")
    Path("docs/out").symlink_to("../outside/file")
    Path("docs/folder").symlink_to("../outside")
    Path("docs/loop").symlink_to("loop")
    Path("docs/hard").hardlink_to("docs/.env")
    os.mkfifo("docs/pipe")
    state = survey(folder="docs").state
    assert state.notes == ["ok: fine"]
    assert state.skipped == dict.fromkeys(
        ["soft", "out", "loop", "hard", "pipe"], "not a plain file"
    )


@pytest.mark.parametrize("name", [".env", "../outside", "{here}/outside"])
def test_the_reader_refuses_a_name_that_no_listing_would_give(name):
    write({"outside": b"SECRET", "docs/.env": b"SECRET"})
    reading = Reading(question="What?", folder="docs", name=name.format(here=Path.cwd()))
    result = run_node(take_note, reading, deps=ScriptedModel())
    assert (result.edge, result.state.skipped) == ("skipped", "private, or outside the folder")


def test_too_many_files_or_no_folder_is_an_error():
    write({"a": b"a", "b": b"b"})
    with pytest.raises(ValueError, match="Over 1 files match"):
        survey(max_files=1)
    with pytest.raises(NotADirectoryError, match="missing is not a folder"):
        survey(folder="missing")


def test_many_notes_are_merged_in_rounds_and_none_is_lost():
    def total(request):
        return str(sum(int(line) for line in request.messages[-1].text.split() if line.isdigit()))

    many = Survey(question="Sum?", notes=[str(number) for number in range(1, 18)])
    first = run_node(reduce_notes, many, deps=ScriptedModel(total))
    assert (first.edge, first.changes) == ("more", {"notes": ["36", "100", "17"]})
    second = run_node(reduce_notes, first.state, deps=ScriptedModel(total))
    assert (second.edge, second.changes) == ("done", {"answer": "153"})


def test_a_run_replays_after_its_files_are_gone():
    write({"a": b"text", "b": b"\0"})
    run = graph.run(Survey(question="What?"), deps=ScriptedModel(["A note.", "An answer."]))
    Path("a").unlink()
    assert graph.replay(run).state.answer == "An answer."


def test_as_a_tool_it_lets_no_model_choose_the_folder():
    assert list(tool(graph).spec.parameters["properties"]) == ["question"]
