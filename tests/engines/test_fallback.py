"""An update whose broadcast fails goes by disk."""

from datetime import timedelta
from pathlib import Path

import pytest
from aiohttp import web

from harness.engines.start import open_engine
from harness.testing.server import _checksums
from harness.trainer.broadcast import Broadcaster
from tests.helpers.engines import BROADCAST, PROMPT, Server, exact_logprobs
from tests.helpers.support import config, open_learner


class Refusing(Server):
    """Goes along with a broadcast, but for one route. It takes no weights from it."""

    def __init__(self, model, refused):
        super().__init__(model)
        self.refused, self.routes = refused, []

    async def _control(self, request):
        self.routes.append(route := request.match_info["route"])
        if route in BROADCAST:
            return web.json_response({}, status=400 if route == self.refused else 200)
        return await super()._control(request)


def broadcasting(model, url):
    return config(model=model, engine={"urls": [url], "weight_transfer": "broadcast"})


@pytest.mark.parametrize("refused", BROADCAST)
async def test_a_server_refuses_a_step_of_it(
    tiny_model, other_model, admin_key, tmp_path, monkeypatch, caplog, refused
):
    if refused == BROADCAST[0]:  # The trainer really waits in the rendezvous.
        monkeypatch.setattr("harness.trainer.broadcast.TIMEOUT", timedelta(seconds=0.3))
    else:
        monkeypatch.setattr(Broadcaster, "join", lambda *_: None)
        monkeypatch.setattr(Broadcaster, "send", lambda *_: None)
    with Refusing(tiny_model, refused) as server:
        async with (
            open_engine(broadcasting(tiny_model, server.url), tmp_path, training=True) as engine,
            open_learner(other_model) as learner,
        ):
            for learner._version in (1, 2):
                await engine.publish(learner)
                assert (await engine.generate([1])).versions[0] == learner.version
    assert server._sums == _checksums(Path(other_model))
    assert caplog.text.count("goes by disk") == 2 and "out of the pool" not in caplog.text
    assert server.routes.count(BROADCAST[0]) == 2  # A group that failed is never used again.
    assert server.routes.count("begin_weight_update") == server.routes.count("end_weight_update")


async def test_a_real_server_serves_the_weights_after_the_trainer_broke_off(
    tiny_model, other_model, sglang_url, admin_key, tmp_path, monkeypatch, caplog
):
    async def fail(*_):
        raise RuntimeError("no route to the server")

    # By then the group is formed and has begun.
    monkeypatch.setattr("harness.engines.sglang.broadcast.BroadcastTransfer._send_buckets", fail)
    async with (
        open_engine(broadcasting(tiny_model, sglang_url), tmp_path, training=True) as engine,
        open_learner(tiny_model) as before,
        open_learner(other_model, version=1) as after,
    ):
        await engine.adopt(before)
        await engine.publish(after)
        reply = await engine.generate(PROMPT, {"seed": 1, "max_tokens": 8})
    assert "goes by disk: RuntimeError: no route" in caplog.text and reply.versions == [1] * 8
    assert reply.logprobs == pytest.approx(exact_logprobs(other_model, PROMPT, reply), abs=1e-4)


async def test_a_group_is_kept_until_it_fails(tiny_model, admin_key, tmp_path, monkeypatch, caplog):
    def send(*_):
        if learner.version == 3:
            raise RuntimeError("connection reset")

    monkeypatch.setattr(Broadcaster, "join", lambda *_: None)
    monkeypatch.setattr(Broadcaster, "send", send)
    groups = []
    with Refusing(tiny_model, None) as server:
        async with (
            open_engine(broadcasting(tiny_model, server.url), tmp_path, training=True) as engine,
            open_learner(tiny_model) as learner,
        ):
            for learner._version in (1, 2, 3, 4):
                await engine.publish(learner)
                groups.append(server.routes.count(BROADCAST[0]))
    assert groups == [1, 1, 1, 2] and caplog.text.count("goes by disk") == 1
