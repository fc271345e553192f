import re

import httpx
import pytest

from harness.adapter.grading_record import GRADING
from harness.cli import main
from harness.store import layout
from harness.view import index
from tests.helpers.stored_runs import padded, rollout, viewer


def listed(url):
    return list(map(int, re.findall(r'class="rollout"[^>]*>(\d+)', httpx.get(url).text)))


@pytest.mark.parametrize(
    ("path", "host", "code", "reason"),
    [
        ("/", "evil.example", 403, "localhost"),
        ("/rollouts?step=x", "localhost", 400, "valid integer"),
        ("/rollouts?min_reward=nan", "localhost", 400, "finite"),
        ("/rollouts?stpe=1", "localhost", 400, "stpe"),
        ("/group?step=1&mode=../x", "localhost", 400, "mode"),
        ("/group?step=1", "localhost", 400, "needs its step, mode and group"),
        ("/group?step=1&mode=train&group=5", "localhost", 404, "no group 5"),
        ("/rollout?step=1&mode=train&group=0&index=0&branch=1", "localhost", 404, "no branch 1"),
        ("/?run=1", "localhost", 404, "no run number 1"),
        ("/eval", "localhost", 404, "no eval"),
        ("/task?task=none", "localhost", 404, "no rollout of the task"),
        ("/compare", "localhost", 404, "needs two evals"),
        ("/pair?a=0:1:train:0:0", "localhost", 400, "Pick two rollouts"),
        ("/pair?a=0:1:../x:0:0", "localhost", 400, "pattern"),
        ("/pair?a=0:1:train:0:0&b=1:1:train:0:0", "localhost", 404, "no run number 1"),
        ("/pair?a=0:1:train:0:0&b=0:1:train:0:9", "localhost", 404, "no rollout 9"),
        ("/config.toml", "localhost", 404, "no page"),
        ("/static/%2e%2e/server.py", "localhost", 404, "no page"),
    ],
)
def test_bad_requests_are_refused_with_a_reason(run, path, host, code, reason):
    run.step(1, [padded()])
    with viewer(run.path) as url:
        reply = httpx.get(url + path, headers={"Host": host})
    assert reply.status_code == code and reason in reply.text and "first" not in reply.text * (code == 403)


def test_a_summary_is_read_once_and_again_after_a_resume_has_replaced_it(run, monkeypatch):
    read, original = [], index.Index._read
    monkeypatch.setattr(index.Index, "_read", lambda self, part: read.append(part.step) or original(self, part))
    for step in (1, 2, 3):
        run.step(step, [[rollout()]])
    with viewer(run.path) as url:
        assert listed(f"{url}/rollouts") == listed(f"{url}/rollouts?fate=trained") == [2, 1, 0]
        run.folder.begin(1)
        run.step(2, [[rollout()]])
        assert listed(f"{url}/rollouts") == [3, 0]
    assert read == [3, 2, 1, 2]


def test_paging_a_search_gives_each_match_once(run):
    for step in (1, 2):
        run.step(step, [padded() for _ in range(15)])
    found = []
    with viewer(run.path) as url:
        address = ["/rollouts?text=hello"]
        while address:
            found += listed(url + address[0])
            older = re.findall(r'id="older"[^>]*href="([^"]*)', httpx.get(url + address[0]).text)
            address = [each.replace("&amp;", "&") for each in older]
    assert found == [*range(120, 240), *range(120)]


def test_the_private_record_of_grading_is_neither_shown_nor_searched(run):
    run.step(1, [[rollout(metadata={GRADING: {"seed": "unshown"}, "info": {GRADING: "a verdict"}})]])
    with viewer(run.path) as url:
        page = httpx.get(f"{url}/rollout?step=1&mode=train&group=0&index=0").text
        assert "a verdict" in page and "unshown" not in page
        assert listed(f"{url}/rollouts?text=verdict") == [0] and not listed(f"{url}/rollouts?text=unshown")


def test_a_damaged_file_is_named_and_hides_no_other_step(run):
    for step in (1, 2):
        run.step(step, [[rollout()]])
    layout.Part(run.path, 1, "train").summary.write_text("Not Parquet")
    with viewer(run.path) as url:
        assert listed(f"{url}/rollouts") == [1] and "step-000001-train.parquet" in httpx.get(f"{url}/rollouts").text


def test_a_folder_that_is_no_run_is_refused(run, tmp_path, capsys):
    assert main(["view", str(run.path), str(tmp_path)]) == 2
    assert "not a run folder" in capsys.readouterr().err
