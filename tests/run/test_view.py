import contextlib
import shutil
import threading
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import sync_playwright

from harness import Branch, RolloutState
from harness.store import layout, parquet
from harness.store.folder import RunFolder
from harness.view.server import make_server
from tests.support import config, encode, probe

HOSTILE = "<img src=x onerror=alert(1)></pre><script>document.title='owned'</script> é"


def write_step(folder, step, size=4):
    call = {"type": "function", "function": {"name": "bash", "arguments": HOSTILE}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": HOSTILE, "tool_calls": [call]},
    ]
    reply = encode(HOSTILE)
    branches = [Branch(encode("Hi") + reply, [0, 0] + [1] * len(reply), [0, 0, -5] + [-0.01] * (len(reply) - 1))]
    fields = {"branches": branches, "messages": messages, "error": HOSTILE} if size == 4 else {}
    samples = [
        RolloutState(
            step=step,
            index=step * size + i,
            group_index=step * size + i * 2 // size,
            env="ab"[i % 2],
            reward=i / 4,
            fate="trained" if i else "masked",
            **fields,
        )
        for i in range(size)
    ]
    parquet.write(layout.Part(folder.path, step, "train"), samples, with_tokens=True)
    folder.write_metrics(
        step,
        {
            "rollout/reward_mean": step / 10,
            "rollout/pass@1": 0.5,
            "fate/trained": 3,
            "train/logprob_gap": 1e-6,
            "time/train": 2,
        },
    )


@pytest.fixture
def live(tmp_path):
    folder = RunFolder(config(env=[probe(name="a"), probe(name="b")]), tmp_path)
    folder.begin(0)
    with contextlib.closing(folder), make_server(tmp_path, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_the_pages_in_a_browser(live):
    folder, url = live
    for step in (1, 2):
        write_step(folder, step)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page, fetched = browser.new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        assert (page.locator("polyline").count(), page.locator("tbody tr").count()) == (5, 8)
        write_step(folder, 3)
        page.select_option("[name=env]", "a")
        page.select_option("[name=fate]", "trained")
        page.fill("[name=min_reward]", "0.3")
        page.click("button")
        page.wait_for_url("**/?step=*")
        assert page.locator("a.rollout").all_inner_texts() == ["14", "10", "6"]
        page.locator("a.group").first.click()
        page.wait_for_url("**/group?*")
        left, right = (section.bounding_box() for section in page.locator("section").all())
        assert left["y"] == right["y"] and left["x"] < right["x"]
        page.click("text=Rollout 14")
        page.wait_for_url("**/rollout?*")
        assert page.locator(".call").inner_text() == f"bash {HOSTILE}"
        assert "".join(page.locator("mark").all_text_contents()) == HOSTILE
        shades = page.locator("mark").evaluate_all("marks => marks.map(m => getComputedStyle(m).backgroundColor)")
        assert shades[0] != shades[1] == shades[2]
        assert page.locator("img, script").count() == 0 and all(each.startswith(url) for each in fetched)


@pytest.mark.slow
def test_a_run_of_100_000_rollouts_opens_by_reading_one_step(live, monkeypatch):
    folder, url = live
    for step in range(1, 101):
        write_step(folder, step, size=1000)
    read, original = [], parquet.read_summary
    monkeypatch.setattr(parquet, "read_summary", lambda part: read.append(part.step) or original(part))
    assert urllib.request.urlopen(url).read().count(b'class="rollout"') == 100
    assert read == [100]


@pytest.mark.parametrize(
    ("path", "host", "code"),
    [
        ("/", "evil.example", 403),
        ("/?step=x", "localhost", 400),
        ("/group?step=9&mode=../x", "localhost", 400),
        ("/config.toml", "localhost", 404),
    ],
)
def test_bad_requests_are_refused(live, path, host, code):
    write_step(live[0], 1)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(urllib.request.Request(live[1] + path, headers={"Host": host}))
    assert refusal.value.code == code
