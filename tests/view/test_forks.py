"""A fork is one history with its ancestors, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from harness.store.lineage import lineage_of
from tests.helpers.browsing import chart
from tests.helpers.stored_evals import made_fork
from tests.helpers.stored_runs import rollout

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium"), pytest.mark.xdist_group("browser")]


def play(run, steps, base, evaluated=()):
    """A reward says whose step it was."""
    for step in steps:
        groups = [[[rollout(float(base + step), f"Said by {run.path.name}")] * 1] for _ in range(2)]
        run.step(step, groups[0], groups[1] if step in evaluated else ())


def curve(page, name):
    data = json.loads(page.text_content("#chart-data"))
    [series] = next(each["series"] for each in data["charts"] if each["title"] == name)
    return dict(zip(*map(data["curves"][series["curve"]].get, ("steps", "values")), strict=True))


@pytest.fixture
def fork(run, tmp_path):
    play(run, range(1, 7), 100, evaluated=(2, 3, 6))
    fork = made_fork(tmp_path / "second", run, 3, trainer={"lr": 1e-7})
    fork.step(3, evaluated=[[rollout(203.0)]])
    play(fork, (4, 5), 200)
    return fork


def test_a_forks_curves_and_rollouts_go_back_through_its_ancestors(fork, view, tmp_path):
    third = made_fork(tmp_path / "third", fork, 4)
    play(third, (5, 6), 300)
    page = view(third)
    assert curve(page, "rollout/reward_mean") == {1: 101, 2: 102, 3: 103, 4: 204, 5: 305, 6: 306}
    assert curve(page, "eval/custom/reward_mean") == {2: 102, 3: 203}
    expect(page.locator("summary")).to_contain_text(
        ["third goes on from step 4 of second", "second goes on from step 3 of first. Settings that differ: 1"]
    )
    over = chart(page, "Reward").locator(".u-over")
    box = over.bounding_box()
    marks = [1 + 5 * (mark.bounding_box()["x"] - box["x"]) / box["width"] for mark in over.locator(".fork").all()]
    assert marks == pytest.approx([3, 4], abs=0.05)
    over.click(position={"x": 2, "y": 100})
    expect(page.locator("h1")).to_contain_text("step 1 third (inherited from first)")
    page.click("a.rollout")
    expect(page.locator("#tokens")).to_have_text("HiSaid by first")
    page.goto("/rollouts")
    assert page.locator("td.reward").all_inner_texts() == ["306", "305", "204", "203", "103", "102", "102", "101"]
    page.goto("/rollouts?text=by+first")
    assert page.locator("td.reward").all_inner_texts() == ["103", "102", "102", "101"]


def test_a_fork_from_an_inherited_step_has_none_of_its_parents_own(fork, view, tmp_path):
    third = made_fork(tmp_path / "third", fork, 2)
    play(third, (3,), 300)
    page = view(third)
    assert curve(page, "rollout/reward_mean") == {1: 101, 2: 102, 3: 303}
    assert curve(page, "eval/custom/reward_mean") == {2: 102}


def test_a_parent_that_is_damaged_or_gone_is_named_and_the_fork_stays(run, fork, view):
    page = view(fork)
    (run.path / "metrics.jsonl").write_bytes(b"\0\0\n")
    page.reload()
    expect(page.locator(".lost")).to_contain_text(f"{run.path}/metrics.jsonl")
    shutil.rmtree(run.path)
    page.reload()
    expect(page.locator(".lost")).to_contain_text(f"Steps up to 3 are not shown. They are those of {run.path}")
    assert curve(page, "rollout/reward_mean") == {4: 204, 5: 205}
    assert page.goto("/rollouts").ok and page.locator("td.reward").all_inner_texts() == ["205", "204", "203"]


def test_a_fork_that_took_its_parents_name_is_not_its_own_parent(run, fork):
    shutil.rmtree(run.path)
    lineage = lineage_of(fork.path.rename(run.path))
    assert not lineage.ancestors and lineage.lost.step == 3
