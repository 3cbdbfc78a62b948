import json
import random
from decimal import Decimal
from pathlib import Path

import pytest

from agentgraph import Agent, GraphError, ModelError, Usage
from agentgraph.models import Price
from agentgraph.testing import (
    Case,
    CaseReport,
    CaseResult,
    ScriptedModel,
    backtest,
    call,
    judge,
    run_cases,
)
from agentgraph.testing.report import interval, t_quantile
from agentgraph.view import PictureError
from tests.benchmarks import two_prompts
from tests.benchmarks.backtesting import SHAPES, false_alarms
from tests.browser import browser, page  # noqa: F401
from tests.kit import Box, only
from tests.testing.desk import Desk, follower


@pytest.mark.parametrize(("df", "t"), [(1, 12.7062), (2.5, 3.5747), (9, 2.2622), (500, 1.9647)])
def test_the_t_quantile_is_that_of_the_tables(df, t):
    assert t_quantile(df) == pytest.approx(t, abs=2e-4)


def test_groups_of_one_give_the_usual_t_interval():
    # Student's sleep data, whose paired interval is in every textbook.
    found = interval(enumerate([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]))
    assert found == pytest.approx((1.58, 0.7001, 2.4599, 10, 10), abs=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_unchanged_noisy_agent_raises_about_one_false_alarm_in_twenty(shape):
    clustered, _ = false_alarms(SHAPES[shape], 600, random.Random(1))
    assert 0.02 <= clustered <= 0.08


def scored(*cases):
    """A report from the group and the trials' scores of each case."""
    return CaseReport(
        [
            CaseResult(Case("q", group=group), "same", scores={"good": score}, key=key)
            for key, (group, scores) in enumerate(cases)
            for score in scores
        ]
    )


def test_trials_are_averaged_and_only_common_cases_are_compared():
    new = scored(*[(None, [1, 0, 0, 0])] * 10, (None, [0]))
    old = scored(*[(None, [1 - n % 2 / 2]) for n in range(10)])
    difference = new.compare(old)["good"]
    assert (difference.mean, difference.cases, difference.verdict) == (-0.5, 10, "fell")
    assert old.compare(new)["good"].verdict == "rose"
    assert new.means == {"good": pytest.approx(2.5 / 11)}


def test_under_ten_groups_there_is_no_interval():
    new, old = (scored(*[(f"g{n % 9}", [score]) for n in range(90)]) for score in (0, 1))
    assert new.compare(old)["good"] == (-1, None, None, 90, 9)
    assert "good: 0.00 against 1.00, -1.00, too few cases to tell" in new.summary(old)
    assert "too few cases to tell a change from noise" in str(new)


def test_only_a_like_report_is_a_control():
    def report(query, **scorers):
        return run_cases(Agent(ScriptedModel(lambda _: "ok")), [Case(query)], scorers=scorers)

    for control, problem in [
        ([], "takes a CaseReport"),
        (report("a"), "no score 'one'"),
        (report("b", one=lambda _: 1), "no case in common"),
    ]:
        with pytest.raises(GraphError, match=problem):
            report("a", one=lambda _: 1).compare(control)


def grader(*grades):
    replies = [json.dumps({"reason": f"It earns {n}.", "grade": n}) for n in grades]
    return ScriptedModel(replies, usage=Usage(100, 0), price=Price(10, 10))


def test_a_judge_grades_stopped_cases_too_and_never_sees_the_recording():
    desk, model = Desk(), grader(5, 9, 2)
    runs = [desk.record(), desk.record(call("refund", amount=41))]
    doubled = follower(lambda rounds: [[["refund", {"amount": 82}]] for _ in rounds])
    report = backtest(
        desk.agent(doubled), runs, scorers={"fair": judge(model, "It is fair.")}, concurrency=1
    )
    assert [(r.scores, r.notes) for r in report.results] == [
        ({"fair": 1}, {"fair": "It earns 5."}),
        ({"fair": 0.25}, {"fair": "It earns 2."}),
    ]
    rubric, work = (message.text for message in model.requests[1].messages)
    assert "It is fair." in rubric
    assert json.loads(work)["actions"] == [{"call": "refund", "arguments": {"amount": 82}}]
    assert "recorded" not in work
    assert report.cost == Decimal("0.023")


def test_a_judge_sees_a_graphs_states_and_its_failure_is_reported():
    def count(box):
        box.count += 1

    model = ScriptedModel(lambda _: ModelError("busy"))
    report = run_cases(only(count), [Case(Box())], scorers={"right": judge(model, "It counts.")})
    work = json.loads(model.requests[0].messages[1].text)
    assert (work["input"]["count"], work["result"]["count"]) == (0, 1)
    assert "The scorer right failed on 1 case, each of which counts as 0: ModelError" in str(report)


HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def reports():
    desk = Desk()
    runs = [desk.record(call("refund", amount=n), thread=str(n)) for n in range(1, 13)]
    runs += [desk.record(call("email", to=HOSTILE), tags={"user": HOSTILE})]

    def edit(rounds):
        [[[name, given]]] = rounds
        if name == "email":
            return []
        return [[[name, {"amount": given["amount"] * (1 if given["amount"] > 8 else 10)}]]]

    scorers = {"brief": lambda result: result.run.text == "Done."}
    return [backtest(desk.agent(m), runs, scorers=scorers) for m in (follower(edit), follower())]


def test_the_summary_is_a_few_lines(reports):
    new, old = reports
    first = new.results[0].case.id
    assert new.summary(old).splitlines()[:2] == [
        "13 cases: 4 the same, 9 changed actions.",
        f"    8  refund: higher amount. In run {first}: It would have called refund(amount=10), recorded 1.",
    ]
    assert "brief: 0.38 against 1.00, -0.62 (95%: -0.92 to -0.31), fell" in new.summary(old)
    assert len(str(new).splitlines()) == 5


def test_the_page_shows_changes_first_and_opens_each_case(reports, page):  # noqa: F811
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    reports[0].draw("out/report.html", reports[1])
    page.goto(Path("out/report.html").absolute().as_uri())
    assert page.locator("h2").all_inner_texts() == [
        "Changed actions",
        "Scores, cost and time",
        "The same",
    ]
    assert page.locator("h4").all_inner_texts() == [
        "8 cases refund: higher amount",
        "1 case email: call left out",
    ]
    assert page.locator(".card").first.locator(".differs pre").all_inner_texts() == ["1", "10"]
    assert HOSTILE in page.locator(".card").last.locator(".side").first.inner_text()
    zero, bar = (
        page.locator(f".interval .{part}").last.bounding_box() for part in ("zero", "range")
    )
    assert bar["width"] > 20
    assert bar["x"] + bar["width"] < zero["x"]

    page.get_by_role("link", name="Open").first.click()
    assert "would have called refund(amount=10)" in page.locator(".viewer .run .error").inner_text()
    page.keyboard.press("ArrowLeft")
    page.reload()
    page.locator(".viewer").get_by_role("link", name="Recorded run").click()
    page.get_by_text("The recorded run.").wait_for()
    assert page.locator(".viewer .heading .badge").inner_text() == "done"
    assert page.locator(".viewer .canvas svg").is_visible()
    page.get_by_role("link", name="← Report").click()
    page.locator(".viewer").wait_for(state="detached")
    assert page.locator(".report").is_visible()
    assert page.locator("img").count() == 0
    assert all(url.startswith(("file:", "data:")) for url in requests)


def test_the_page_of_cases_that_were_run_for_real(page):  # noqa: F811
    agent = Agent(ScriptedModel(lambda _: "5"))
    report = run_cases(agent, [Case("2+3?", "5"), Case("2+2?", "4")], trials=2)
    with pytest.raises(PictureError, match=r"Use \.html"):
        report.draw("report.svg")
    report.draw("report.html")
    page.goto(Path("report.html").absolute().as_uri())
    text = page.locator(".report").inner_text()
    assert "50% of the cases passed every time" in text
    assert "'4' is not in '5'" in text
    assert "too few cases" in text


def test_the_backtest_of_two_prompts_runs_on_a_scripted_model(capsys):
    def reply(request):
        if request.messages[-1].role == "tool":
            return "Done."
        return call("refund", order=18, amount=30 if "never" in request.messages[0].text else 90)

    two_prompts.main(ScriptedModel(reply), None)
    assert "within_price: 1.00 against 0.00" in capsys.readouterr().out
