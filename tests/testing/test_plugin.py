import subprocess
import sys

import pytest


def test_unused_it_loads_neither_pydantic_nor_the_engine(pytester, run_pytest):
    pytester.makepyfile("""
        import sys

        def test_modules():
            loaded = {name for name in sys.modules if name.startswith(("agentgraph", "pydantic"))}
            assert loaded == {"agentgraph", "agentgraph.pytest_plugin"}

        def test_other_assertions_are_left_alone():
            assert ["a"] == ["b"]
    """)
    result = run_pytest()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*At index 0 diff*"])
    result.stdout.no_fnmatch_line("*graph coverage*")


def test_the_kit_needs_no_pytest():
    program = "import sys; sys.modules['pytest'] = None; from agentgraph.testing import *"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_wrong_path_shows_the_steps(pytester, run_pytest, flow):
    pytester.makepyfile("""
        from flow import Letter, graph

        def test_other():
            assert graph.run(Letter()).path == ["sort", "archive"]

        def test_shorter():
            assert ["sort", "send"] == graph.run(Letter(text="")).path
    """)
    run_pytest().stdout.fnmatch_lines(
        [
            "E*the path has 'send' at step 1, where 'archive' was expected",
            "E*0  sort*send -> send*",
            "E*1  send*-> END*",
            'E*post*"ih"',
            "E*done after 2 steps*",
            "E*the path has nothing at step 1, where 'send' was expected",
        ]
    )


def test_recorded_runs_for_real_only_on_request(pytester, run_pytest, flow):
    pytester.makepyfile(
        test_mail="""
        import pytest
        from flow import Letter, graph

        @pytest.mark.parametrize("text", ["a/b", "a:b", "A/B"])
        def test_sends(recorded, text):
            assert recorded(graph, Letter(text=text)).state.receipt == text[::-1]
        """
    )
    sent = pytester.path / "sent.txt"
    result = run_pytest()
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(["*There is no recording*Run pytest with --record*"])
    assert not sent.exists()
    run_pytest("--record").assert_outcomes(passed=3)
    assert len(list(pytester.path.glob("recordings/test_mail/test_sends-*.jsonl"))) == 3
    run_pytest().assert_outcomes(passed=3)
    assert len(sent.read_text().split()) == 3


@pytest.mark.parametrize(("action", "own"), [("store_true", "--record"), ("store", "--record=all")])
def test_a_projects_own_record_option_works_and_records_nothing(
    pytester, run_pytest, flow, action, own
):
    pytester.makeconftest(
        f"def pytest_addoption(parser): parser.addoption('--record', action='{action}')"
    )
    pytester.makepyfile(
        test_mail="""
        from flow import Letter, graph

        def test_theirs(request):
            assert request.config.getoption("record")

        def test_ours(recorded):
            assert recorded(graph, Letter()).state.receipt == "ih"
        """
    )
    run_pytest(own).assert_outcomes(passed=1, failed=1)
    assert not (pytester.path / "sent.txt").exists()
    run_pytest(own, "--graph-record").assert_outcomes(passed=2)
