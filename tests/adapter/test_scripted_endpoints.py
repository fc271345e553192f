"""A scripted test calls no endpoint that may cost money."""

import re

import pytest

from harness.errors import UsageError
from harness.testing import play
from tests.helpers.support import chat_endpoint, probe, run_group


@pytest.fixture
def paid(monkeypatch):
    """A mock on loopback, which is made to count as remote."""
    monkeypatch.setattr("harness.adapter.endpoints._LOOPBACK", re.compile("(?!)"))
    with chat_endpoint(lambda body: "yes") as endpoint:
        yield endpoint


async def test_a_script_takes_the_place_of_the_recipes_client():
    with chat_endpoint(lambda body: "1") as (url, seen):
        client = {"base_url": url, "api_key_var": "UNSET"}
        [played] = await play({"model": "vendor/big", "client": client, "env": probe()}, ["7"])
        [looped], _ = await run_group(["7"], client=client)
    assert (played.reward, looped.reward, seen) == (7, 7, [])


@pytest.mark.parametrize("who", ["judge", "seat"])
async def test_a_remote_judge_or_seat_is_called_only_if_asked_for(paid, who):
    url, seen = paid
    client = {"base_url": url, "api_key_var": "UNSET"}
    env = {
        "judge": probe({"reward": "constant", "judges": [{"id": "reference", "answer_field": "prompt", **client}]}),
        "seat": probe(id="user-sim", user={"model": "big", "client": client | {"type": "eval"}, "max_turns": 1}),
    }[who]
    with pytest.raises(UsageError, match="remote_endpoints=True"):
        await play({"env": env}, ["7"])
    assert seen == []
    await play({"env": env}, ["7"], remote_endpoints=True)
    assert len(seen) == 1


async def test_a_remote_judge_that_code_builds_fails_its_rollout(paid, monkeypatch):
    url, seen = paid
    monkeypatch.setenv("PRIME_INFERENCE_URL", url)
    monkeypatch.setattr("harness.adapter.endpoints.falls_back_to_hosted", lambda *given: False)
    [sample] = await play({"env": {"taskset": {"id": "judged-env"}}}, ["a"])
    assert "remote_endpoints=True" in sample.error and seen == []
