"""Two evals, and two transcripts, side by side in a real browser."""

import pytest
from playwright.sync_api import expect

from harness.cli import main
from harness.view import compare_pages
from tests.helpers.browsing import cells
from tests.helpers.stored_evals import group, made_eval
from tests.helpers.stored_runs import failed, rollout

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium"), pytest.mark.xdist_group("browser")]

HOSTILE = "<img src=x onerror=alert(1)>"


def assert_side_by_side(page):
    left, right = (pane.bounding_box() for pane in page.locator(".pair .pane").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    assert all(box["width"] > 600 and box["height"] > 500 and box["y"] + box["height"] <= 768 for box in (left, right))


def test_a_comparison_has_the_commands_figures_and_leads_to_two_transcripts(tmp_path, view, capsys, monkeypatch):
    monkeypatch.setattr(compare_pages, "PAGE_ROWS", 8)
    won = [f"won {number}" for number in range(10)]
    a = made_eval(tmp_path / "a", {key: [0, 0.5] for key in won} | {HOSTILE: [0, 1], "tied": [1, 1], "mine": [1, 1]})
    tasks = {key: [0, 1] for key in won} | {"won 3": [1, 1], HOSTILE: [0, failed("engine")], "tied": [1, 1]}
    b = made_eval(tmp_path / "b", tasks, seed=1)
    assert main(["compare", str(a.path), str(b.path)]) == 0
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    page = view(a, b)
    page.click("nav >> text=Compare")
    rows = [" ".join(row).split() for row in cells(page, ".differences tbody tr")]
    assert (
        len(rows) == 3 and all(row in printed for row in rows) and rows[0][-6:] == ["10", "1", "1", "B", "is", "better"]
    )
    expect(page.locator("p.notice")).to_contain_text(["only A has them: 1", "0 of 24 in A, and 1 of 24 in B"])
    assert cells(page, ".settings tbody tr") == [["seed", "0", "1"]]
    assert cells(page, ".won tbody tr")[0] == ["won 3", "0 → 1", "0.25 → 1", "side by side", "Solve won 3"]
    assert HOSTILE in page.inner_text(".lost") and not page.locator("img").count()
    page.click(".lost .to-pair")
    expect(page.locator("#side-a .assistant .content")).to_have_text("I get 1")
    expect(page.locator("#side-b")).to_contain_text("failed (engine)")
    assert_side_by_side(page)
    page.click("#side-b .choices >> text=0")
    expect(page.locator(".assistant .content")).to_have_text(["I get 1", "I get 0"])
    page.goto("/compare")
    page.click("text=More tasks")
    expect(page.locator(".won tbody tr")).to_have_count(2)


def test_any_two_evals_of_a_run_can_be_chosen(run, view):
    for step, task in ((0, "t"), (10, "other"), (20, "t"), (30, "t")):
        run.step(step, evaluated=[group(task, [step] * 8)])
    page = view(run, at="/compare")
    assert cells(page, ".differences tr")[-1][:4] == ["reward", "0.000", "30.000", "+30.000"]
    page.select_option("[name=a]", label="first at step 10")
    page.click("button:text('Compare')")
    expect(page.locator(".notice")).to_contain_text("no task in common")
    page.select_option("[name=a]", label="first at step 20")
    page.click("button:text('Compare')")
    expect(page.locator(".differences")).to_contain_text("+10.000")


def test_two_of_a_group_are_picked_and_read_side_by_side_with_seat_and_advantage(run, view):
    seats = ["proposer", "solver"] * 4
    members = [rollout(i / 8, f"Text {i}\n" * 200, agent=seats[i], advantage=i - 3.5) for i in range(8)]
    run.step(1, [members])
    page = view(run, at="/group?step=1&mode=train&group=0")
    expect(page.locator(".member h2").nth(1)).to_contain_text("seat solver · reward 0.125 · advantage -2.5")
    page.get_by_label("Rollout 2 on the left").check()
    page.get_by_label("Rollout 5 on the right").check()
    page.click("text=Read the two side by side")
    expect(page.locator(".credit")).to_contain_text(
        ["seat proposer · reward 0.25 · advantage -1.5", "seat solver · reward 0.625 · advantage 1.5"]
    )
    expect(page.locator(".assistant .content")).to_contain_text(["Text 2", "Text 5"])
    assert_side_by_side(page)
