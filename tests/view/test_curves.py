"""The overview and the eval report, in a real browser."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from harness import Status
from harness.rollout.passk import confidence_interval
from tests.helpers.browsing import HIGHEST_INK, cells, chart, point_at_the_peak
from tests.helpers.stored_runs import MadeRun, failed, padded, rollout

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium"), pytest.mark.xdist_group("browser")]


def test_from_a_spike_among_1200_steps_to_its_cause_and_its_tokens(run, view):
    for step in range(1, 1201):
        if step == 777:
            run.step(step, [[failed("grader", "KeyError: 'score'") for _ in range(8)]], [padded(failed("engine"))])
        else:
            run.step(step, metrics={"rollout/failed_rate": 0.0})
    page = view(run)
    place, depth = point_at_the_peak(chart(page, "Training: failed and truncated"))
    assert depth < 0.2
    expect(page.locator("#tooltip")).to_contain_text(re.compile(r"step 777rollout/failed_rate1rollout/truncated_rate0"))
    page.mouse.click(*place)
    expect(page.locator("h1")).to_contain_text("step 777")
    assert cells(page, ".counts tr") == [["failed (grader)", "8", ""], ["failed", "8", ""]]
    assert [row[:2] for row in cells(page, "#times tr")] == [
        *(["rollout", "6.00 s"], ["train", "3.00 s"], ["publish", "0.25 s"]),
        *(["storing and other", "0.75 s"], ["eval", "2.00 s"]),
    ]
    page.click(".errors.train >> text=KeyError: 'score'")
    page.locator("a.rollout").first.click()
    expect(page.locator("#error")).to_have_text("KeyError: 'score'")
    expect(page.locator("#tokens")).to_have_text("HiHello")


def test_axes_have_ticks_and_a_drag_zooms(run, view):
    for step in range(1, 101):
        run.step(step, metrics={"train/logprob_gap": step * 1e-8})
    page = view(run)
    page.add_init_script("window.drawn = []; CanvasRenderingContext2D.prototype.fillText = (text) => drawn.push(text)")
    page.reload()
    box = chart(page, "Logprob gap").locator(".u-over").bounding_box()
    assert {"20", "100", "1e-6"} <= set(page.evaluate("drawn.splice(0)"))
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.54, box["y"] + 50, steps=3)
    page.mouse.up()
    page.wait_for_function("() => drawn.includes('53')")
    page.click("#unzoom")
    page.wait_for_function("() => drawn.includes('100')")


def test_values_of_any_size_are_drawn(run, view):
    for step in (1, 2):
        run.step(step, metrics={"huge": -step * 1e100, "tiny": step * 1e-300, "zero": 0, "flat": 1 + step * 1e-15})
    page = view(run)
    for name in ("huge", "tiny", "zero", "flat"):
        assert chart(page, name, "metrics").locator("canvas").evaluate(HIGHEST_INK), name


def test_the_keyboard_reads_points_and_opens_one(run, view):
    for step in (1, 2, 3):
        run.step(step, [padded()], metrics={"train/loss": 1 - step * 1e-9})
    page = view(run)
    chart(page, "Loss").locator(".plot").focus()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#tooltip")).to_have_text("step 2train/loss1.00000")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("step 2")


def test_every_metric_has_a_chart_and_failures_of_training_and_eval_are_apart(run, view):
    own = rollout(1.0, rewards={"tidy": 0.5}, metrics={"</script>calls": 3})
    run.step(1, [padded(own, failed("tool"))], [padded(failed("engine"), failed("engine"))])
    page = view(run)
    assert set(page.locator("#metrics figcaption").all_text_contents()) == run.folder.metrics_of(1).keys() - {"step"}
    assert chart(page, "Training: rollouts by cause").locator("button").all_inner_texts() == ["rollout/cause/tool 1"]
    page.fill("#metric-filter", "CALLS")
    expect(page.locator("#metrics figure:visible")).to_have_text(["rollout/metric/</script>calls3"])
    causes = chart(page, "Eval: rollouts by cause")
    assert causes.locator("button").all_inner_texts() == ["eval/custom/cause/engine 2"]
    causes.locator(".u-over").click()
    expect(page.locator("#rollouts tbody tr")).to_have_text([re.compile(r"eval.*failed \(engine\)", re.S)] * 2)


def test_several_runs_share_charts_and_show_how_their_settings_differ(run, view, tmp_path):
    other = MadeRun(tmp_path / "other/first", trainer={"lr": 3e-4}, custom={"new": True})
    run.step(1, [padded()])
    other.step(1, [[rollout(1.0) for _ in range(8)]])
    page = view(run, other)
    names = [f"{tmp_path.name}/first", "other/first"]
    assert cells(page, "#differences tr") == [
        ["", *names],
        ["trainer.lr", "1e-06", "0.0003"],
        ["custom.new", "not set", "true"],
    ]
    rewards = chart(page, "rollout/reward_mean")
    assert rewards.locator("button").all_inner_texts() == [f"{names[0]} 0.5", f"{names[1]} 1"]
    rewards.locator(".u-over").click(position={"x": 2, "y": 2})
    expect(page.locator("td.reward")).to_have_text(["1"] * 8)


def test_a_live_run_adds_points_and_charts_and_keeps_what_is_typed(run, view):
    page = view(run)
    expect(page.locator("main")).to_contain_text("No step has ended yet")
    run.step(1, [padded()])
    page.fill("#metric-filter", "cause")
    run.step(2, [padded(failed("tool"))])
    expect(page.locator("#metrics figure:visible")).to_have_text(["rollout/cause/tool1"], timeout=20_000)
    expect(page.locator("h1")).to_contain_text("step 2 of")
    assert '"steps":[1,2],"values":[0.0,1]' in page.text_content("#chart-data")  # Before a cause came, it was 0.
    expect(page.locator("#metric-filter")).to_be_focused()


def test_an_eval_folder_shows_intervals_causes_and_tasks(tmp_path, view):
    run = MadeRun(tmp_path, "eval")
    assert "eval has not ended" in view(run).inner_text("main")
    cut = rollout(0.0, status=Status.TRUNCATED, cause="max_turns")
    hard = [rollout(0.0, prompt="The hard one") for _ in range(5)] + [failed("grader"), failed("grader"), cut]
    run.step(0, evaluated=[[rollout(1.0) for _ in range(8)], padded(), hard])
    page = view(run)
    assert "step 0" not in page.inner_text("main") and not page.locator("figure").count()
    estimates = {row[0]: row[1:3] for row in cells(page, ".estimates tbody tr")}
    assert list(estimates) == ["pass@1", "pass@2", "pass@4", "pass@8"]
    assert estimates["pass@8"] == ["0.667", "{:.3f} to {:.3f}".format(*confidence_interval([1, 1, 0]))]
    assert cells(page, ".troubles tr") == [["failed (grader)", "2", "It broke"], ["truncated (max_turns)", "1", ""]]
    tasks = cells(page, "#tasks tbody tr")
    assert [row[3] for row in tasks] == ["0 of 8", "4 of 8", "8 of 8"] and tasks[0][-1] == "The hard one"


def test_an_eval_from_before_a_change_of_threshold_says_so(run, view):
    run.step(0, evaluated=[padded()])
    page = view(run)
    assert "step 0 of" in page.inner_text("h1")
    MadeRun(run.path, resumed_at=1, pass_threshold=2)
    page.goto("/eval")
    expect(page.locator(".notice")).to_contain_text("logged a pass@1 of 0.500")


def test_a_tasks_history(run, view):
    for step in range(1, 31):
        run.step(step, [[rollout(step / 100, task="mine", task_data={"answer": "seven"})] * 1, padded()])
    page = view(run, at="/rollouts?step=3")
    page.click("text=mine")
    expect(page.locator("main")).to_contain_text("seven")
    point_at_the_peak(page.locator("figure"))
    expect(page.locator("#tooltip")).to_have_text("step 30training0.3")
    assert [row[-1] for row in cells(page, "#history tbody tr")] == [str(step / 100) for step in range(30, 5, -1)]
    page.click("#older")
    expect(page.locator("#history tbody tr")).to_have_count(5)


def linear(colour):
    channels = np.array([int(value) for value in re.findall(r"\d+", colour)[:3]]) / 255
    return np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)


def contrast(one, other):
    """As WCAG defines it."""
    darker, lighter = sorted(linear(colour) @ [0.2126, 0.7152, 0.0722] + 0.05 for colour in (one, other))
    return lighter / darker


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_colours_stand_out_and_no_two_series_differ_by_colour_alone(run, view, scheme):
    run.step(1, [padded(*(failed(f"cause{i}") for i in range(7)))])
    page = view(run)
    page.emulate_media(color_scheme=scheme)
    page.reload()
    style = "(element, name) => getComputedStyle(element)[name]"
    background = page.locator("body").evaluate(style, "backgroundColor")
    assert (contrast(background, "0 0 0") < 2) == (scheme == "dark")
    for text in ("h1", "h1 small", "nav .run a"):
        assert contrast(page.locator(text).first.evaluate(style, "color"), background) > 4.5
    lines = chart(page, "Training: rollouts by cause").locator(".swatch path").all()
    assert all(contrast(line.evaluate(style, "stroke"), background) > 3 for line in lines)
    assert len({line.evaluate(style, "strokeDasharray") for line in lines}) == len(lines) == 7
