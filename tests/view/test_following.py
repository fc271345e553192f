"""What a reader has chosen holds while a run goes on, is resumed or dies, in a real browser."""

import fcntl
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from harness.store import layout
from harness.store.folder import RunFolder
from harness.store.liveness import is_running
from tests.helpers.browsing import chart, point_at_the_peak
from tests.helpers.stored_runs import MadeRun, padded

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium"), pytest.mark.xdist_group("browser")]

QUICK_POLLS = "{ const wait = setTimeout; window.setTimeout = (fn, ms) => wait(fn, Math.min(ms ?? 0, 100)); }"
RECORD_TICKS = "window.drawn = []; CanvasRenderingContext2D.prototype.fillText = (text) => drawn.push(text)"


@pytest.fixture
def follow(view):
    def open_page(run, at="/"):
        page = view(run, at="/stamp")
        page.add_init_script(QUICK_POLLS)
        page.add_init_script(RECORD_TICKS)
        page.goto(at)
        return page

    return open_page


def test_a_zoom_outlasts_a_new_step_in_mid_drag_and_holds_on_back(run, follow):
    for step in range(1, 100):
        run.step(step, metrics={"train/loss": step * 1e-8, "train/grad_norm": 0})
    page = follow(run)
    page.fill("#metric-filter", "loss")
    chart(page, "Gradient norm").locator("button").click()
    box = chart(page, "Loss").locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.52, box["y"] + 50)
    run.step(100, metrics={"train/loss": 0})
    expect(page.locator("h1")).to_contain_text("step 100")
    page.mouse.move(box["x"] + box["width"] * 0.54, box["y"] + 50)
    page.mouse.up()
    page.wait_for_function("() => drawn.includes('53')")
    chart(page, "Loss").locator(".u-over").click()
    expect(page.locator("h1")).to_contain_text("Rollouts of step 5")
    page.go_back()
    page.wait_for_function("() => drawn.includes('53') && !drawn.includes('100')")
    expect(page.locator("#metrics figure:visible")).to_have_count(1)
    expect(chart(page, "Gradient norm").locator("button")).to_have_attribute("aria-pressed", "false")
    page.click("#unzoom")
    page.wait_for_function("() => drawn.includes('100')")


def test_a_tooltip_stays_on_its_point_as_steps_come(run, follow):
    for step in range(1, 21):
        run.step(step, metrics={"train/loss": float(step == 10)})
    page = follow(run)
    point_at_the_peak(figure := chart(page, "Loss"))
    expect(page.locator("#tooltip")).to_have_text("step 10train/loss1")
    for step in range(21, 41):
        run.step(step, metrics={"train/loss": 0})
    page.wait_for_function("() => drawn.includes('40')")
    expect(page.locator("#tooltip")).to_be_visible()
    expect(page.locator("#tooltip")).to_have_text("step 10train/loss1")
    ring, over = (figure.locator(each).bounding_box() for each in (".ring", ".u-over"))
    assert (ring["x"] + ring["width"] / 2 - over["x"]) / over["width"] == pytest.approx(9 / 39, abs=0.01)
    page.mouse.move(0, 0)
    expect(page.locator("#tooltip")).to_be_hidden()


def test_settings_follow_a_resume(run, follow):
    page = follow(run)
    page.click("#settings summary")
    MadeRun(run.path, steps=77, trainer={"lr": 0.125})
    expect(page.locator("#settings dt:text-is('trainer.lr') + dd")).to_have_text("0.125")
    expect(page.locator("#settings dl")).to_be_visible()
    expect(page.locator("h1")).to_contain_text("of 77")


def test_a_run_that_is_killed_says_so(tmp_path, follow):
    run = MadeRun(tmp_path / "run", steps=2)
    run.step(1, [padded()])
    job = RunFolder(run.args, run.path)
    with subprocess.Popen(
        [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[job._lock.fileno()]
    ) as held:
        job.close()  # The process has the job's lock now.
        pages = follow(run), follow(run, "/rollouts")
        assert [page.inner_text(".state") for page in pages] == ["running"] * 2
        assert not pages[0].locator(".stopped").count()
        held.kill()
    for page in pages:
        expect(page.locator(".state")).to_have_text("stopped")
    expect(pages[0].locator("p.stopped")).to_contain_text(re.compile(f"No job is running.*--resume.*{run.path}"))
    run.step(2, [padded()])
    expect(pages[0].locator(".state")).to_have_text("finished")
    assert not pages[0].locator(".stopped").count()
    (run.path / "checkpoints/.partial-step-2").mkdir(parents=True)
    pages[0].reload()
    expect(pages[0].locator(".state")).to_have_text("stopped")


def test_the_viewer_keeps_no_lock_and_writes_nothing(run, view, monkeypatch):
    def files():
        return {path: path.stat().st_mtime_ns for path in (run.path, *run.path.rglob("*"))}

    run.step(1, [padded()])
    before = files()
    page = view(run)
    assert files() == before
    page.close()
    RunFolder(run.args, run.path).close()
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", lambda *_: (_ for _ in ()).throw(OSError("No locks available")))
        assert is_running(run.path) is None and not view(run).locator(".state, .stopped").count()
    (run.path / ".lock").unlink()
    assert view(run).inner_text(".state") == "stopped" and not (run.path / ".lock").exists()


def test_steps_that_are_set_aside_go_and_a_damaged_file_is_named(run, follow):
    for step in (1, 2):
        run.step(step, [padded(size=1)], [padded(size=1)])
    page = follow(run, "/rollouts")
    (run.path / "replaced").mkdir()
    for part in layout.parts(run.path)[2:]:
        part.summary.rename(run.path / "replaced" / part.summary.name)
    expect(page.locator("a.rollout")).to_have_text(["1", "0"])
    assert page.request.get("/group?step=2&mode=train&group=2").status == 404
    assert "Eval at step 1" in page.request.get("/eval").text()
    lines = (metrics := run.path / "metrics.jsonl").read_bytes()
    metrics.write_bytes(b"\0\0\n")
    expect(page.locator("#fault")).to_contain_text(str(metrics))
    assert page.request.get("/").status == 409
    metrics.write_bytes(lines)
    expect(page.locator("#fault")).to_be_hidden()
    (tokens := layout.Part(run.path, 1, "train").tokens).write_text("cut")
    assert page.goto("/rollouts?text=a").status == 409 and str(tokens) in page.inner_text("#reason")
    assert page.goto("/group?step=1&mode=train&group=0").status == 409 and str(tokens) in page.inner_text("#reason")
