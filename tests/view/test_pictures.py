# ruff: noqa: RUF001  (pictures write counts with the multiplication sign)
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest

from agentgraph import END, Context, Graph, node, open_store
from agentgraph.graphs import plan_execute, refund, supervisor
from agentgraph.view import PictureError, draw_coverage, draw_diff, draw_traffic
from tests.view.samples import (
    Batch,
    Count,
    Note,
    Order,
    counter,
    failed_run,
    fan_out,
    hostile_graph,
    orders,
    react_run,
    tick,
)

SVG = "{http://www.w3.org/2000/svg}"
TAKEN, DIM, RED = "#4f46e5", "#b9c4d4", "#dc2626"


def words(element):
    return " ".join(text.text.strip() for text in element.iter(f"{SVG}text"))


def parts(picture, kind):
    """The outline of each node, edge or cluster, by the text on it."""
    groups = ElementTree.fromstring(picture.svg).iter(f"{SVG}g")
    return {
        words(group): next(part for part in group if part.get("stroke") not in (None, "none"))
        for group in groups
        if group.get("class") == kind
    }


def colours(picture, kind):
    return {text: outline.get("stroke") for text, outline in parts(picture, kind).items() if text}


def all_text(picture):
    return words(ElementTree.fromstring(picture.svg))


def test_a_graph_shows_its_nodes_labels_and_guards():
    picture = refund.graph.draw()
    assert set(colours(picture, "node")) == {"triage", "review", "pay", "END"}
    assert set(colours(picture, "edge")) == {"valid", "spam", "yes guards pay", "no"}


def test_a_run_is_numbered_in_order_with_the_rest_dimmed():
    picture = react_run().draw()
    assert colours(picture, "edge") == {
        "1, 5 tools": TAKEN,
        "2, 6 approved guards act": TAKEN,
        "3, 7": TAKEN,
        "4, 8 continue": TAKEN,
        "9 finalAnswer": TAKEN,
        "10": TAKEN,
        "denied": DIM,
        "limit": DIM,
    }
    assert "act ×2 solveQuadraticEquation smallestRealNumber" in parts(picture, "node")
    assert all_text(picture).startswith("ReActAgent done 10 steps")
    assert "2,240 tokens" in all_text(picture)


def test_a_failed_run_shows_where_and_why():
    picture = failed_run().draw()
    assert colours(picture, "node")["charge ×1 charge_card raised retried ×1 failed here"] == RED
    assert colours(picture, "node")["END"] == DIM
    assert all_text(picture).startswith("orders failed ConnectionError")


def test_an_error_edge_is_red_and_dashed():
    edge = parts(orders.run(Order(trouble="timeout")).draw(), "edge")["2 TimeoutError"]
    assert edge.get("stroke") == RED
    assert edge.get("stroke-dasharray")


def test_a_paused_run_shows_where_it_waits():
    assert "review ×1 paused here" in parts(
        refund.graph.run(refund.Ticket(amount=5)).draw(), "node"
    )


def test_a_long_run_keeps_its_labels_short():
    edges = parts(counter.run(Count(until=2000)).draw(), "edge")
    assert set(edges) == {"", "1, 2 … 1999 again 1,999 times", "2000 enough"}


def test_a_fork_starts_at_its_own_first_node():
    fork = orders.fork(orders.run(Order()), at=2)
    assert "g_start --> g_n2\n" in fork.draw().mermaid
    assert colours(fork.draw(), "node")["reserve"] == DIM


def test_a_declared_child_is_in_the_static_picture():
    assert list(parts(fan_out.draw(), "cluster")) == ["counter"]
    assert "tick" in parts(fan_out.draw(), "node")


@pytest.mark.parametrize("example", [supervisor, plan_execute])
def test_the_labels_of_a_child_stay_inside_its_box(example):
    groups = {g.get("id"): g for g in ElementTree.fromstring(example.graph.draw().svg).iter()}
    outline = groups["g_0"].find(f"{SVG}path").get("d")
    right = max(map(float, re.findall(r"([\d.]+),", outline)))
    labels = [
        text
        for id, group in groups.items()
        if str(id).startswith("g_0_e")
        for text in group.iter(f"{SVG}text")
    ]
    assert "answer" in [label.text for label in labels]
    for label in labels:
        width = len(label.text) * float(label.get("font-size")) * 0.6
        assert float(label.get("x")) + width < right, label.text


def test_a_fan_out_is_one_box_with_a_count():
    picture = fan_out.run(Batch(width=60)).draw()
    assert list(parts(picture, "cluster")) == ["counter ×60"]
    assert "tick ×120" in parts(picture, "node")
    assert "×60 enough" in parts(picture, "edge")


def test_children_nest_and_show_where_they_stand():
    async def ask_twice(batch: Batch, ctx: Context[None]) -> None:
        await ctx.gather(*(ctx.call(k, refund.graph, refund.Ticket(amount=1)) for k in "ab"))

    middle = Graph(Batch, {ask_twice: END}, name="middle")

    async def outer(batch: Batch, ctx: Context[None]) -> None:
        await ctx.call("middle", middle, batch)

    picture = Graph(Batch, {outer: END}).run(Batch()).draw()
    assert list(parts(picture, "cluster")) == ["middle", "refund ×2"]
    assert "review ×2 paused here ×2" in parts(picture, "node")


def test_traffic_sets_widths_and_marks_failures_and_dead_edges():
    runs = [orders.run(Order(trouble=t)) for t in ["none"] * 6 + ["timeout"]] + [failed_run()]
    picture = draw_traffic(orders.shape, (run.record for run in runs))
    widths = {text: float(e.get("stroke-width")) for text, e in parts(picture, "edge").items()}
    assert widths["×8 in stock"] > widths["×6 paid"] > widths["×1 TimeoutError"]
    assert "sold out never taken" in widths
    assert "1 handled error charge_card raised ×2 retried ×2 failed here ×1" in all_text(picture)
    assert all_text(picture).startswith("orders 7 done 1 failed 8 runs")


def test_traffic_counts_tokens_by_node():
    runs = [react_run().record for _ in range(2)]
    nodes = parts(draw_traffic(runs[0].top.shape, runs), "node")
    assert next(text for text in nodes if text.startswith("think ×6")).endswith("3,840 tokens")


def test_traffic_keeps_a_node_that_the_code_has_lost():
    older = Graph(Count, {node(tick, name="tock"): {"again": tick, "enough": END}})
    nodes = parts(draw_traffic(counter.shape, [older.run(Count()).record]), "node")
    assert "tick" in nodes
    assert any(text.startswith("tock ×3") for text in nodes)


def test_coverage_marks_the_edges_never_taken():
    picture = draw_coverage(counter.shape, {counter.shape.edges[1]: 4})
    assert colours(picture, "edge") == {"again never taken": RED, "×4 enough": "#15803d"}
    assert "1 of 2 edges taken" in all_text(picture)


def test_a_diff_colours_what_only_one_run_took():
    first, second = (orders.run(Order(trouble=t)).record for t in ("none", "timeout"))
    picture = draw_diff(first, second)
    edges = colours(picture, "edge")
    assert len({edges[k] for k in ("1 in stock", "paid A 2", "TimeoutError B 2", "sold out")}) == 4
    assert "charge ×1 the paths part here" in parts(picture, "node")


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("run.svg", b"<svg"),
        ("RUN.PNG", b"\x89PNG"),
        ("new/folder/run.Pdf", b"%PDF"),
        ("run.dot", b"digraph"),
        ("run.mmd", b"flowchart"),
        ("run.html", b"<!doctype html>"),
    ],
)
def test_the_suffix_is_the_format(name, start):
    counter.run(Count()).draw(name)
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("graph.gif", "Use one of .svg, .png, .pdf, .dot, .mmd."),
        ("graph", "names no format"),
        ("graph.html", "steps through one run"),
        ("taken/graph.svg", "Cannot write"),
    ],
)
def test_a_bad_path_is_explained_and_leaves_no_file(name, message):
    Path("taken").touch()
    with pytest.raises(PictureError, match=message):
        counter.draw(name)
    assert [path.name for path in Path().iterdir()] == ["taken"]


@pytest.mark.parametrize(
    "name",
    [
        "</script><b>x</b>",
        r"\N \G \l \\ end" + "\\",
        '"a" -> {b}',
        "&amp; &#65; ]]>",
        "שלום 你好",
        "node",
    ],
)
def test_names_stay_text(name):
    picture = hostile_graph(name).run(Note()).draw("run.png")
    assert f"{name} ×1 echo" in parts(picture, "node")
    assert f"1 {name}" in parts(picture, "edge")


def test_control_characters_are_written_out():
    picture = hostile_graph("a\u202eb\x00\n").draw()
    assert r"a\u202eb\x00\n" in parts(picture, "node")
    assert repr(picture).isprintable()


def test_mermaid():
    assert orders.draw().mermaid.splitlines()[:11] == [
        "flowchart TD",
        '    g_start((" "))',
        '    g_n0("reserve")',
        '    g_n1("charge")',
        '    g_n2("ship")',
        '    g_n3("release")',
        '    g_end((("END")))',
        "    g_start --> g_n0",
        '    g_n0 -->|"in stock"| g_n1',
        '    g_n0 -->|"sold out"| g_end',
        '    g_n1 -->|"paid"| g_n2',
    ]


def test_mermaid_writes_punctuation_as_entity_codes():
    assert 'g_n0("#34;#60;b#62;#96;#37;#37;")' in hostile_graph('"<b>`%%').draw().mermaid


def test_a_notebook_gets_the_picture():
    assert counter._repr_svg_() == counter.draw()._repr_svg_() == counter.draw().svg


def test_a_stored_run_draws_without_its_code():
    with open_store("runs.db") as store:
        run = fan_out.run(Batch(), store=store)
        assert store.load(run.id).draw().svg == run.draw().svg


def test_threads_can_draw_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: orders.draw().svg, range(12)))) == 1


def test_drawing_needs_no_program_and_prints_nothing():
    program = "from agentgraph.graphs.refund import graph; graph.draw('graph.png')"
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PATH": ""}, capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
