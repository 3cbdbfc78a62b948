import pytest

SENDS = """
    from flow import Letter, graph

    def test_sends():
        graph.run(Letter())
"""


def test_lists_and_draws_untaken_edges_and_fails_under_a_threshold(pytester, run_pytest, flow):
    pytester.makepyfile(SENDS)
    pytester.makeconftest("""
        from agentgraph import END, Graph, State

        unused = Graph(State, {(lambda state: None): END}, name="../mail")
    """)
    result = run_pytest("--graph-cov-fail-under=51", "--graph-cov-draw=pictures")
    result.stdout.fnmatch_lines(
        [
            "*= graph coverage =*",
            "../mail    0 of   1 edges    0%  conftest.py",
            "    never taken: <lambda> --> END",
            "mail       2 of   3 edges   66%  flow.py",
            "    never taken: sort --drop--> END",
            "total      2 of   4 edges   50%",
            "Pictures are in pictures",
            "FAILED Edge coverage is under 51%*",
        ],
        consecutive=True,
    )
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert sorted(p.name for p in pytester.path.glob("pictures/*")) == ["___mail.svg", "mail.svg"]
    assert "2 of 3 edges taken" in (pytester.path / "pictures/mail.svg").read_text()


def test_workers_add_up_and_a_lone_node_counts(pytester, run_pytest, flow):
    pytester.makepyfile(
        test_run=SENDS,
        test_node="""
        from agentgraph import node
        from agentgraph.testing import run_node
        from flow import Letter, sort

        def test_drops():
            run_node(node(sort, name="other"), Letter(text=""))
        """,
    )
    result = run_pytest("-n2", "--dist=loadfile", "--graph-cov-fail-under=100")
    result.stdout.fnmatch_lines(["mail     3 of   3 edges  100%*", "total    3 of   3 edges  100%"])
    assert result.ret == pytest.ExitCode.OK


def test_children_error_edges_rebuilt_tables_and_closures(pytester, run_pytest, flow):
    pytester.makepyfile("""
        from agentgraph import END, Graph, node
        from agentgraph.testing import run_node
        from flow import Letter, graph

        async def forward(letter, ctx):
            await ctx.call("child", graph, letter)

        def test_rebuilt():
            for text in ("", "bug"):
                Graph(Letter, {forward: {None: END, KeyError: END}}, name="parent").run(Letter(text=text))

        def test_closures():
            a, b = (node(lambda letter: None, name=name) for name in "ab")
            Graph(Letter, {a: b, b: END}, name="pair")
            run_node(a, Letter())
    """)
    result = run_pytest("--graph-cov")
    result.stdout.fnmatch_lines(
        ["mail * 1 of   3*", "pair * 1 of   2*", "    never taken: b --> END", "parent * 2 of   2*"]
    )
    assert result.ret == pytest.ExitCode.OK


def test_a_selection_counts_graphs_that_no_test_imports(pytester, run_pytest, flow):
    pytester.makepyfile(SENDS)
    pytester.mkpydir("app").joinpath("idle.py").write_text(
        "from agentgraph import END, Graph, State\n"
        "graph = Graph(State, {(lambda state: None): END}, name='idle')\n"
    )
    result = run_pytest("--graph-cov-only=app", "--graph-cov-only=agentgraph.graphs.refund:graph")
    result.stdout.fnmatch_lines(["idle * 0 of   1*", "refund * 0 of   5*", "total * 0 of   6*"])
    result.stdout.no_fnmatch_line("mail *")


@pytest.mark.parametrize(
    ("option", "line"),
    [
        ("--graph-cov-only=flwo", "FAILED --graph-cov-only=flwo selects nothing: No module named*"),
        ("--graph-cov-only=json", "FAILED * it has no Graph or Agent*"),
        ("--graph-cov-fail-under=100", "No graph was built."),
    ],
)
def test_covering_nothing_is_no_pass(pytester, run_pytest, option, line):
    pytester.makepyfile("def test_nothing(): pass")
    result = run_pytest(option)
    result.stdout.fnmatch_lines([line])
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_a_threshold_is_a_percentage(run_pytest):
    run_pytest("--graph-cov-fail-under=101").stderr.fnmatch_lines(["*a number from 0 to 100*"])
