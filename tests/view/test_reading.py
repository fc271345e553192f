"""Given text, errors, other scripts and images read as what they are, in a real browser."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer

from harness import Branch
from harness.state import Picture
from tests.helpers.browsing import cells
from tests.helpers.seeing import as_url, noise
from tests.helpers.stored_runs import failed, padded, rollout
from tests.helpers.support import encode, run_command

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium"), pytest.mark.xdist_group("browser")]

FIRST = "/rollout?step=1&mode=train&group=0&index=0"
FIXTURES = Path(__file__).parents[1] / "run"
ARABIC = "مرحبا بالعالم"
LEFT_EDGES = """element => {
    const edges = [], walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
    for (let node; (node = walker.nextNode()); ) {
        for (const letter of node.data.matchAll(/\\p{Script=Arabic}/gu)) {
            range.setStart(node, letter.index);
            range.setEnd(node, letter.index + 1);
            edges.push(range.getBoundingClientRect().left);
        }
    }
    return edges;
}"""


def test_an_sft_runs_text_is_given_and_its_evals_is_sampled(scripted, tmp_path, view):
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"messages": rollout().messages}))
    settings = scripted | {"steps": 1, "sft": {"data": data, "batch_size": 1}, "rollout_workers": 0}
    settings["eval"] = {"envs": [scripted["env"]], "n_tasks": 1, "n_samples": 1}
    with ThreadPoolExecutor() as thread:  # The browser's driver runs an event loop in this one.
        assert thread.submit(run_command, "sft", tmp_path, settings).result() == 0
    page = view(SimpleNamespace(path=tmp_path / "run"))
    expect(page.locator("h1")).to_contain_text(f"sft on {data}")
    expect(page.locator(".state")).to_have_text("sft, finished")
    page.goto(FIRST)
    expect(page.locator("#tokens .given")).to_have_text([*"Hello", "<|im_end|>"])
    assert all(word not in page.content() for word in ("Sampled", "sure", "logprob", "advantage"))
    expect(page.locator(".turn > b")).to_have_text("Turn 1, given")
    page.goto("/rollouts?mode=eval")
    page.locator("a.rollout").first.click()
    assert "logprob" in page.locator("#tokens mark").first.get_attribute("title") and not page.locator(".given").count()


@pytest.mark.parametrize("has_task_data", [True, False], ids=["format 2", "format 1"])
def test_a_run_that_kept_only_its_last_conversation_opens_on_its_prompt(tmp_path, view, has_task_data):
    path = shutil.copytree(FIXTURES / "format-2", tmp_path / "run")
    if not has_task_data:
        tokens = path / "rollouts/tokens/step-000001-train.parquet"
        pq.write_table(pq.read_table(tokens).drop_columns(["task_data", "tools", "turns"]), tokens)
    for file in list(path.glob("rollouts/**/*.parquet")):
        shutil.copy(file, file.with_name(file.name.replace("train", "eval")))
    page = view(SimpleNamespace(path=path), at=FIRST)
    expect(page.locator("#transcript .message").first).to_contain_text("Task 0")
    assert page.locator(".turn > b").all_inner_texts() == ["Turn 1", "Turn 2", "Turn 3"]
    assert page.locator(".change").count() == 1
    page.click("[data-turn='3'] .to-tokens")
    expect(page.locator("#branches [aria-current]")).to_have_text("1")
    for address in (page.get_attribute("a.task", "href"), "/group?step=1&mode=train&group=0", "/eval"):
        page.goto(address)
        shown = page.inner_text("#task" if "group" in address else "main")
        assert "Task 0" in shown and "So far" not in shown


def test_each_kind_of_error_has_its_count_and_leads_to_its_rollouts(run, view):
    frame = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\n'
    chained = f"{frame}KeyError: 'score'\n\nDuring handling of the above exception, another exception occurred:\n\n"
    errors = [f"TimeoutError: request {id} timed out" for id in ("7", "a1b2c3d4", "99", "0f0f0f0f")]
    errors += [f"{chained}{frame}ValueError: no verdict"] * 3 + ["KeyError: 'score'"] * 2
    errors += [f"KeyError: '{name}'" for name in "uvwxyz"]
    run.step(1, *([[failed("grader", error) for error in errors]] for _ in range(2)))
    kinds = [["4", "TimeoutError: request … timed out"], ["3", "ValueError: no verdict"], ["2", "KeyError: 'score'"]]
    kinds += [["1", error] for error in errors[9:]]
    page = view(run, at="/rollouts")
    assert cells(page, ".errors.train tr") == kinds
    page.click(".errors.train >> text=TimeoutError")
    expect(page.locator("#rollouts td.wide")).to_have_text(errors[:4])
    page.goto("/eval")
    assert cells(page, ".troubles tr") == [["failed (grader)", *kind] for kind in kinds]
    page.locator(".troubles tr a").nth(1).click()
    expect(page.locator("#rollouts td.wide")).to_have_text(["ValueError: no verdict"] * 3)


def test_arabic_runs_from_right_to_left_and_its_letters_join(run, view):
    tokenizer = Tokenizer.from_file(str(run.path / "tokenizer.json"))
    whole, in_bytes = rollout(reply=ARABIC), rollout(reply=ARABIC)
    tokenizer.add_tokens(["مر", "حبا", "بال", "عالم"])
    tokenizer.save(str(run.path / "tokenizer.json"))
    ids = tokenizer.encode(ARABIC).ids
    whole.branches = [Branch([*encode("Hi"), *ids], [0, 0] + [1] * 5, [-0.5] * 7, [0] * 7)]
    run.step(1, [[in_bytes, whole]])
    page = view(run, at="/rollouts?text=حبا")
    places = [(None, ".excerpt"), (FIRST, "#tokens"), (None, ".assistant"), (FIRST[:-1] + "1", "#tokens")]
    for address, selector in places:
        if address:
            page.goto(address)
        edges = page.locator(selector).first.evaluate(LEFT_EDGES)
        assert len(edges) == 12 and edges == sorted(set(edges), reverse=True), selector
    # A letter that stands alone has another shape, and in a font that is not monospaced another width.
    page.locator("#tokens, .assistant pre").evaluate_all("all => all.forEach(e => e.style.font = '40px DejaVu Sans')")
    tokens, text = (page.locator(each).evaluate(LEFT_EDGES) for each in ("#tokens", ".assistant"))
    assert [edge - tokens[0] for edge in tokens] == pytest.approx([edge - text[0] for edge in text], abs=1)


def test_an_images_2000_placeholders_are_one_mark(run, view):
    samples = [rollout(prompt=f"Look{'<|im_start|>' * 2000}   Which?{'!' * 20}") for _ in range(2)]
    picture = Picture(start=4, end=2004, digest="", width=0, url=as_url(noise(0, 40, 20)))
    samples[0].branches[0].pictures = (picture,)
    run.step(1, [padded(*samples, size=2)])
    page = view(run, at=FIRST)
    assert page.text_content("#tokens") == f"Lookimage, 2,000 tokens   Which?{'!' * 20}Hello"
    expect(page.locator("#tokens mark").last).to_be_in_viewport()
    assert "token 2033," in page.locator("#tokens mark").first.get_attribute("title")
    assert page.request.get(page.get_attribute(".placeholders", "href")).body().startswith(b"\x89PNG")
    page.goto(FIRST[:-1] + "1")  # A rollout function may give the tokens and no picture.
    expect(page.locator(".placeholders")).to_have_text("<|im_start|>, 2,000 tokens")
