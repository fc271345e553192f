"""The SGLang client against scripted faults."""

import asyncio
import itertools

import pytest
import torch
from aiohttp import web

from harness import Status
from harness.engines.sglang import fleet
from harness.engines.sglang.server import ServerState
from harness.errors import EngineError, UsageError
from harness.testing import ScriptedServer, tool_call
from harness.trainer.sharding import RankGroup
from loops import LocalhostLoop
from tests.helpers.engines import Server, until
from tests.helpers.families import make_family
from tests.helpers.support import config, decode, open_learner, probe


async def test_an_abort_goes_on_within_the_budget(pool, tiny_model):
    server = Server(tiny_model, ["abcde", "defghijk"], faults=["abort"])
    async with pool(server) as engine:
        reply = await engine.generate([1, 2], {"max_tokens": 8})
    assert [(len(r["input_ids"]), r["sampling_params"]["max_new_tokens"]) for r in server.requests] == [
        (2, 8),
        (5, 5),
    ]
    assert (decode(reply.tokens), len(reply.logprobs), len(reply.versions)) == ("abcdefgh", 8, 8)


@pytest.mark.parametrize(("rest", "whole"), [("Dcd END", "abEND"), ("x END y", "abENx END"), ("x", "abENx<|im_end|>")])
async def test_a_stop_string_that_straddles_an_abort_ends_the_turn(pool, tiny_model, rest, whole):
    server = Server(tiny_model, ["abENxxx", rest], faults=["abort"])
    async with pool(server) as engine:
        reply = await engine.generate([1, 2], {"max_tokens": 50, "stop": ["END"]})
    assert decode(reply.tokens) == whole and reply.finish_reason == "stop"
    assert len(reply.logprobs) == len(reply.versions) == len(reply.tokens) and len(server.requests) == 2


async def test_half_a_tool_call_is_never_a_finished_turn(pool, tiny_model):
    call = tool_call("calc_add", amount=4)
    server = Server(
        tiny_model,
        lambda prompt, seed: "" if "<tool_call>" in prompt else call,
        faults=itertools.repeat("abort"),
    )
    async with (
        pool(server, max_retries=1) as engine,
        LocalhostLoop(config(model=tiny_model, env=probe({"tools": {}})), engine=engine) as loop,
    ):
        [sample] = await loop.run(loop.tasks()[0], 1, "eval")
    assert (sample.status, sample.cause, sample.metadata["turns"]) == (Status.FAILED, "engine", 0)


@pytest.mark.parametrize("fault", ["error", "reset", "hang", "garbled"])
async def test_a_fault_is_retried_within_a_budget(pool, tiny_model, fault):
    server = Server(tiny_model, faults=[fault, None, fault, fault])
    async with pool(server, request_timeout_s=0.5, max_retries=1) as engine:
        assert decode((await engine.generate([1])).tokens) == "abcdefghij<|im_end|>"
        with pytest.raises(EngineError, match="attempt 2"):
            await engine.generate([1])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda answer: answer["meta_info"]["output_token_logprobs"].pop(),
        lambda answer: answer["meta_info"]["output_token_logprobs"][0].__setitem__(0, None),
        lambda answer: answer["meta_info"]["weight_versions"][0].update(version="default"),
        lambda answer: answer["meta_info"]["weight_versions"][0].update(end=1),
        lambda answer: answer["meta_info"].pop("finish_reason"),
    ],
)
async def test_a_reply_that_does_not_add_up_is_not_used(pool, tiny_model, spoil):
    class Spoiling(Server):
        def _answer(self, *args):
            spoil(answer := super()._answer(*args))
            return answer

    async with pool(Spoiling(tiny_model), max_retries=0) as engine, open_learner(tiny_model) as weights:
        await engine.adopt(weights)
        with pytest.raises(EngineError, match="cannot be trusted"):
            await engine.generate([1])


async def test_a_cancelled_request_is_aborted_on_the_server(pool, tiny_model, monkeypatch):
    server, routes, control = Server(tiny_model, faults=["hang"]), [], ScriptedServer._control

    async def recording(self, request):
        routes.append(await request.json())
        return await control(self, request)

    monkeypatch.setattr(ScriptedServer, "_control", recording)
    async with pool(server) as engine:
        running = asyncio.create_task(engine.generate([1]))
        await until(lambda: server.requests)
        running.cancel()
        await until(lambda: {"rid": server.requests[0]["rid"]} in routes)


async def test_groups_are_spread_and_each_stays_on_its_server(pool, tiny_model):
    servers = [Server(tiny_model, seconds_per_token=0.002) for _ in range(2)]
    async with pool(*servers) as engine:
        for _ in range(2):
            await asyncio.gather(*(engine.generate([group], affinity=group) for group in range(4) for _ in range(3)))
    assert [sorted(r["input_ids"][0] for r in server.requests) for server in servers] == [
        [0] * 6 + [2] * 6,
        [1] * 6 + [3] * 6,
    ]


async def test_a_dead_servers_requests_move_on(pool, tiny_model):
    dying, other = Server(tiny_model, faults=itertools.repeat("hang")), Server(tiny_model)
    async with pool(dying, other) as engine:
        running = asyncio.gather(*(engine.generate([1], affinity=1) for _ in range(4)))
        await until(lambda: len(dying.requests) == 4)
        await asyncio.to_thread(dying.__exit__)
        assert [reply.finish_reason for reply in await running] == ["stop"] * 4
        await until(lambda: engine.fleet.routes.urls == (other.url,))


@pytest.mark.parametrize("lie", ["fails", "keeps its weights"])
async def test_a_server_gets_no_traffic_until_it_is_current(pool, tiny_model, lie):
    bad, good = Server(tiny_model), Server(tiny_model)
    async with pool(bad, good) as engine, open_learner(tiny_model) as weights:
        await engine.adopt(weights)
        weights._version, bad.lies = 1, lie
        with torch.no_grad():  # One step of bfloat16, in one element.
            weight = weights.rank.trainer.model.model.layers[1].mlp.down_proj.weight
            weight[0, 0] = torch.nextafter(weight[0, 0].bfloat16(), torch.tensor(9.0).bfloat16())
        await engine.publish(weights)
        await asyncio.sleep(0.1)
        await asyncio.gather(*(engine.generate([1]) for _ in range(4)))
        assert (len(bad.requests), len(good.requests)) == (0, 4)
        bad.lies = None
        await until(lambda: bad.url in engine._routes.urls)
        assert (await engine.generate([1])).versions[0] == 1 and len(bad.requests) == 1


async def test_a_server_that_returns_behind_the_trainer_takes_the_next_update(pool, tiny_model):
    returning, other = Server(tiny_model), Server(tiny_model)
    async with pool(returning, other) as engine, open_learner(tiny_model) as weights:
        await engine.adopt(weights)
        weights._version, engine.fleet._update.saved = 1, None  # As after a broadcast.
        engine.fleet.servers[0].state = ServerState.OUT
        await until(lambda: engine.fleet.servers[0].state is ServerState.BEHIND)
        assert engine.fleet.routes.urls == (other.url,)
        await engine.publish(weights)
        assert engine.fleet.routes.urls == (returning.url, other.url)


async def test_checksums_tell_two_bfloat16_versions_one_step_apart(tiny_model):
    async with open_learner(tiny_model) as weights:
        names = ["model.layers.0.self_attn.qkv_proj.weight", "model.layers.0.mlp.down_proj.weight"]
        before = await weights.checksums(names, "bfloat16", 2, 0)
        with torch.no_grad():
            weight = weights.rank.trainer.model.model.layers[0].self_attn.v_proj.weight
            weight[-1, 0] = torch.nextafter(weight[-1, 0].bfloat16(), torch.tensor(9.0).bfloat16())
        after = await weights.checksums(names, "bfloat16", 2, 0)
    assert [[a == b for a, b in zip(before[name], after[name], strict=True)] for name in names] == [
        [True, False],
        [True, True],
    ]


async def test_a_large_model_is_proved_whole_once_and_then_in_parts_with_every_small_tensor(tiny_model, monkeypatch):
    monkeypatch.setattr("harness.trainer.proof.PROOF_BYTES", 1)
    monkeypatch.setattr("harness.trainer.proof._ALWAYS_PROVED_UP_TO", 500)
    norms = {f"model.layers.{layer}.input_layernorm.weight" for layer in (0, 1)}
    large = [f"model.layers.{layer}.mlp.down_proj.weight" for layer in (0, 1)]
    proved = []
    async with open_learner(tiny_model) as weights:
        for weights._version in (1, 2, 3):
            proved.append(set(await weights.checksums([*norms, *large], "float32", 1, weights.version)))
    assert proved == [{*norms, *large}, {*norms, large[0]}, {*norms, large[1]}]


async def test_a_routers_proof_gathers_none_of_its_experts(tmp_path, monkeypatch):
    whole, gathered, router = RankGroup.whole, [], "model.layers.0.mlp.gate.weight"
    monkeypatch.setattr(RankGroup, "whole", lambda group, shard: gathered.append(shard) or whole(group, shard))
    async with open_learner(make_family(tmp_path, "Qwen3-MoE")) as weights:
        gathered.clear()
        assert await weights.checksums([router], "bfloat16", 1, 0)
        shape = weights.rank.exporter.specs("bfloat16")[router].shape
    assert [(list(each.shape), each.dtype) for each in gathered] == [(list(shape), torch.bfloat16)]


async def test_an_update_that_no_server_takes_ends_the_run(pool, tiny_model, monkeypatch):
    monkeypatch.setattr(fleet, "REFUSAL_RETRY_S", 0.2)
    server = Server(tiny_model)
    server.lies = "fails"
    async with pool(server) as engine, open_learner(tiny_model) as weights:
        with pytest.raises(EngineError, match="no server holds version 0"):
            await engine.adopt(weights)
        assert server._unpaused.is_set()


async def test_a_routers_workers_are_found(pool, tiny_model):
    workers = [Server(tiny_model) for _ in range(2)]

    class Router(Server):
        def _app(self):
            async def listed(request):
                return web.json_response({"workers": [{"url": worker.url} for worker in workers]})

            app = web.Application()
            app.router.add_get("/workers", listed)
            return app

    async with pool(Router(tiny_model), *workers, urls=1) as engine, open_learner(tiny_model) as weights:
        await engine.adopt(weights)
    assert [worker._label for worker in workers] == ["0", "0"]


@pytest.mark.slow
async def test_512_requests_are_in_flight_together_whatever_the_proxy_variables_say(pool, tiny_model, monkeypatch):
    class Barrier(Server):
        everyone = asyncio.Barrier(512)

        async def _queue(self, body):
            await self.everyone.wait()

    with Server(tiny_model) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        args = config(model=tiny_model, env=probe({"reward": "constant"}), max_in_flight=512)
        async with (
            pool(Barrier(tiny_model), max_retries=0) as engine,
            LocalhostLoop(args, engine=engine) as loop,
        ):
            assert len(await loop.run(loop.tasks()[0], 512)) == 512
    assert proxy.requests == []


async def test_an_idle_connection_that_the_server_closed_causes_no_failure(pool, tiny_model):
    server = Server(tiny_model)
    async with pool(server) as engine:
        await engine.generate([1])
        for connection in server._runner.server.connections:
            server._loop.call_soon_threadsafe(connection.force_close)
        assert (await engine.generate([1])).finish_reason == "stop"


async def test_training_without_the_admin_key_is_refused(pool, tiny_model, monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    with pytest.raises(UsageError, match=r"\$SGLANG_ADMIN_API_KEY"):
        async with pool(Server(tiny_model)):
            pass
