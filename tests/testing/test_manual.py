import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs/testing.md"


def test_the_manuals_tests_pass(pytester, run_pytest):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    pytester.makepyfile("\n\n".join(blocks))
    run_pytest("--record").assert_outcomes(passed=7)
    result = run_pytest("--graph-cov")
    result.assert_outcomes(passed=7)
    result.stdout.fnmatch_lines(["refund * of   5 edges*"])
