"""A brief outage of an outside service is waited out."""

import contextlib
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import Status
from harness.testing import ScriptedPolicy
from loops import LocalhostLoop
from tests.helpers import images
from tests.helpers.support import chat_endpoint, config, metrics, probe, run_command, run_group

pytestmark = pytest.mark.patient


class Outage:
    """It begins with the first request."""

    def __init__(self, seconds):
        self._seconds = seconds
        self._began = None
        self.refused = 0

    def lasts(self):
        self._began = self._began or time.monotonic()
        is_down = time.monotonic() - self._began < self._seconds
        self.refused += is_down
        return is_down

    def __call__(self, body):
        return 503 if self.lasts() else "yes"


def served(url, **task):
    return {"taskset": {"id": "served-env", "task": {"url": url, **task}}, "agent": {"harness": {"id": "chat"}}}


@pytest.mark.parametrize(
    ("stage", "library"), [("setup", "urllib"), ("setup", "aiohttp"), ("reward", "urllib"), ("reward", "httpx")]
)
async def test_a_set_up_or_a_reward_waits_beyond_the_deadline(stage, library):
    with chat_endpoint(outage := Outage(1.5)) as (url, _):
        group, policy = await run_group(["1", "2"], served(url, stage=stage, library=library), 2, rollout_timeout_s=1)
    assert sorted(sample.reward for sample in group) == [0, 1] and outage.refused > 2 == len(policy.prompts)


@pytest.mark.parametrize("who", ["judge", "seat"])
async def test_a_judge_or_a_seat_waits(who):
    with chat_endpoint(outage := Outage(1)) as (url, _):
        client = {"base_url": url, "api_key_var": "UNSET"}
        env = {
            "judge": probe({"judges": [{"id": "reference", "answer_field": "prompt", **client}]}),
            "seat": probe(id="user-sim", user={"model": "big", "client": client | {"type": "eval"}, "max_turns": 1}),
        }[who]
        [sample], _ = await run_group(["1"], env)
    assert sample.status != Status.FAILED and outage.refused


@pytest.mark.parametrize("policy", [None, "score"])
async def test_a_service_that_stays_down_is_waited_for_once_and_is_never_the_models_fault(monkeypatch, policy):
    monkeypatch.setattr("harness.runtime.outages.OUTAGE_S", 2.0)
    # After a pause as long as the whole wait, the next failure would begin another outage.
    monkeypatch.setattr("harness.runtime.outages._LONGEST_PAUSE_S", 0.25)
    with chat_endpoint(lambda body: 503) as (url, seen):
        args = config(env=served(url) | {"on_grader_error": policy})
        async with LocalhostLoop(args, engine=ScriptedPolicy(args, ["1", "1"])) as loop:
            [task] = loop.tasks(1)
            [first] = await loop.run(task, 1, "eval")
            tries = len(seen)
            [second] = await loop.run(task, 1, "eval")
    assert (first.cause, second.cause, len(seen)) == ("grader", "grader", tries + 1) and tries > 2


async def test_a_refusal_is_no_outage():
    with chat_endpoint(lambda body: 404) as (url, seen):
        [sample], _ = await run_group(["1"], served(url))
    assert (sample.cause, len(seen)) == ("grader", 1)


@pytest.mark.long
def test_an_outage_that_no_error_names_slows_the_run_and_does_not_end_it(scripted, tmp_path):
    with chat_endpoint(Outage(5)) as (url, _):
        assert run_command("train", tmp_path, scripted | {"env": served(url, stage="setup", library="a program")}) == 0
    assert [line["train/skipped"] for line in metrics(tmp_path / "run")] == [0, 0, 0]


@contextlib.contextmanager
def in_front_of(address, outage):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if outage.lasts():
                return self.send_error(503)
            with contextlib.closing(http.client.HTTPConnection(address)) as registry:
                registry.request(
                    "GET", self.path, headers={"Accept": ", ".join(self.headers.get_all("Accept", ["*/*"]))}
                )
                answer = registry.getresponse()
                self.send_response_only(answer.status)
                for header in answer.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer.read())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.long
@pytest.mark.needs("docker-registry")
@pytest.mark.needs("bwrap")
def test_a_run_waits_for_a_registry_that_answers_503_for_five_seconds(scripted, tmp_path):
    with images.registry(tmp_path) as registry, in_front_of(registry.address, outage := Outage(5)) as address:
        registry.push(images.write_image(tmp_path / "oci", images.system_layer("bash")), "task:1")
        taskset = {"image": f"{address}/task:1"}
        env = probe({"reward": "parity"}, loop="sandbox", taskset=taskset, sandbox={"image_cache": tmp_path / "cache"})
        assert run_command("train", tmp_path, scripted | {"env": env, "steps": 1}) == 0
    [line] = metrics(tmp_path / "run")
    assert (line["fate/trained"], line["fate/failed"]) == (16, 0) and outage.refused
