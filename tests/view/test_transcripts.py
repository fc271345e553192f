"""Long rollouts in the viewer, in a real browser: compaction, helpers, and the way from a turn to its tokens."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from long_agents import compacting
from playwright.sync_api import expect

from harness.testing import stub_model, tool_call
from harness.view.transcript import transcript_of
from loops.agents.compaction import ASK
from tests.helpers.seeing import as_url, noise
from tests.helpers.stored_runs import MadeRun, padded, rollout
from tests.helpers.support import probe, run_group

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium"), pytest.mark.xdist_group("browser")]

FIRST = "/rollout?step=1&mode=train&group=0&index=0"
REPLIES = [f"Reply {number}." for number in range(1, 100)]


def played(env, replies=REPLIES, **settings):
    with ThreadPoolExecutor() as thread:  # The browser's driver runs an event loop in this one.
        return thread.submit(asyncio.run, run_group(replies, env, **settings)).result()[0][0]


def by(path, **env):
    return probe(agent={"harness": {"id": "function", "path": path}}, **env)


def test_forty_turns_open_on_the_prompt_and_each_leads_to_its_tokens(run, view, hook):
    async def agent(client, messages):
        await compacting(client, messages, turns=40, every=8)

    sample = played(by(hook(agent)))
    run.step(1, [[sample]], [[played(by("long_agents.compacting"))]])
    page = view(run, at=FIRST)
    assert page.locator("#transcript .message").first.inner_text().split() == ["user", "Task", "0"]
    assert page.locator("#transcript .turn > b").all_inner_texts() == [f"Turn {number}" for number in range(1, 41)]
    assert page.locator("#transcript .turn .content").all_inner_texts() == REPLIES[:40]
    after_a_compaction = page.locator(".entry:has(.change.compacted) .turn")
    assert after_a_compaction.evaluate_all("all => all.map(e => e.dataset.turn)") == ["9", "17", "25", "33"]
    assert "Task 0" in page.inner_text("#tokens") and not page.locator(".helper").count()
    page.click("#transcript [data-turn='29'] .to-tokens")
    expect(page.locator("#tokens .chosen")).to_be_in_viewport()
    expect(page.locator("#transcript .chosen[data-turn='29']")).to_be_in_viewport()
    assert "".join(page.locator("#tokens .chosen ~ mark").all_inner_texts()).startswith("Reply 29.<|im_end|>")
    assert page.inner_text("#branches [aria-current]") == "3"
    page.click(".entry:has([data-turn='17']) .change a")
    assert page.locator("#transcript .content").all_inner_texts()[:2] == ["So far: Reply 16.", "Reply 17."]
    for address in (f"/task?task={sample.task}", "/group?step=1&mode=train&group=0", "/eval"):
        page.goto(address)
        shown = page.inner_text("#task" if "group" in address else "main")
        assert "Task 0" in shown and "So far" not in shown
    assert [page.request.get(f"{FIRST}&{word}").status for word in ("turn=41", "turn=0", "conversation=5")] == [404] * 3


def test_helpers_turns_are_marked_and_found_by_search(run, view):
    run.step(1, [padded(played(by("long_agents.delegating")))])
    page = view(run, at=FIRST)
    helpers = [f"Turn {number}, a helper's" for number in range(2, 6)]
    assert page.locator("#transcript .turn > b").all_inner_texts() == ["Turn 1", *helpers, "Turn 6"]
    assert all(page.inner_text("#transcript").count(text) == 1 for text in ("Part A", "More of B", "Task 0"))
    page.goto("/rollouts?text=more+of+b")
    assert page.locator("a.rollout").all_inner_texts() == ["0"]


def test_every_screenshot_is_shown_though_the_agent_kept_only_the_newest(tmp_path, view):
    urls = " ".join(as_url(noise(0, width, 64)) for width in (64, 96, 128))
    run = MadeRun(tmp_path / "run", model=(model := stub_model(vision=True)))
    run.step(1, [[played(by("long_agents.watching", taskset={"prompts": [urls]}), model=model)]])
    page = view(run, at=FIRST)
    page.wait_for_function("() => [...document.images].every(image => image.complete)")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [64, 96, 128]
    assert page.locator(".change.rewritten").count() == 2 and not page.locator(".compacted, .helper").count()


def test_a_verdict_and_token_counts_are_shown_and_found(run, view):
    notes = {"info": {"calls": [{"reason": 'Line one\n"two"'}]}, "usage": {"prompt_tokens": 123}}
    run.step(1, [padded(rollout(metadata=notes))])
    page = view(run, at=FIRST)
    expect(page.locator(".facts")).to_contain_text(['info.calls.0.reasonLine one\n"two"usage.prompt_tokens123'])
    page.goto("/rollouts?text=%22two%22")
    assert page.locator("a.rollout").all_inner_texts() == ["0"]


@pytest.mark.parametrize("max_tokens", [200, 900], ids=["the last result is kept", "all is summed up"])
def test_our_own_compaction_is_known_for_what_it_is(max_tokens):
    def reply(prompt, seed):
        return f"Summary {seed}" if ASK in prompt[-400:] else tool_call("calc_repeat", text="word " * 20, times=4)

    env = probe({"tools": {}}, agent={"harness": {"id": "chat", "compact": True}, "max_turns": 12})
    entries = transcript_of(played(env, reply, engine={"context_length": 5000}, sampling={"max_tokens": max_tokens}))
    summaries = [entry.turn for entry in entries[:-1] if entry.reply["content"]]
    assert [entry.turn - 1 for entry in entries if entry.change == "compacted"] == summaries != []
    assert not any(entry.is_helper for entry in entries)


def test_a_summary_ahead_of_the_exchange_that_was_kept_is_no_helpers():
    first, large = (tool_call("calc_repeat", text=word * 10, times=24) for word in ("first ", "large "))
    env = probe({"tools": {}}, agent={"harness": {"id": "chat", "compact": True}})
    sample = played(env, [first, large, "Summary", "1"], engine={"context_length": 4000}, sampling={"max_tokens": 200})
    entries = transcript_of(sample)
    assert entries[-1].change == "compacted" and not any(entry.is_helper for entry in entries)
