"""Episodes are admitted against the servers' KV caches, and their time in queues is on no deadline."""

import asyncio
import contextlib
import math
import random

import pytest

from harness import Status, VerifiersRolloutFn
from harness.engines.sglang import admission
from harness.engines.start import open_engine
from harness.runtime import ledger
from loops import LocalhostLoop
from tests.helpers.caching import CachingServer
from tests.helpers.engines import until
from tests.helpers.support import config, metrics, run_command


def tokens(count, seed):
    return random.Random(seed).choices(range(256), k=count)


class Talk(contextlib.AbstractContextManager):
    """One episode, whose history grows."""

    def __init__(self, engine, opening, seed=None, mode="train"):
        self.engine, self.session = engine, engine.open_session(mode)
        self.history = tokens(opening, self.session.number if seed is None else seed)

    async def turn(self, result=1):
        with self.session.requesting() as request:
            reply = await self.engine.generate(self.history, {"max_tokens": 4})
            request.queued_s = reply.queued_s
        self.history += reply.tokens + tokens(result, f"{self.session.number} {len(self.history)}")

    def __exit__(self, *exception):
        self.session.close()


async def play(engine, opening, turns, result=1, tool_s=0.0, **options):
    with Talk(engine, opening, **options) as talk:
        for _ in range(turns):
            await talk.turn(result)
            await asyncio.sleep(tool_s)
    return talk.session


@pytest.fixture
def serving(pool, tiny_model):
    """The engine has seen a second turn, which switches admission on."""

    @contextlib.asynccontextmanager
    async def connect(cache_tokens, servers=1, **options):
        started = [CachingServer(tiny_model, cache_tokens=cache_tokens, **options) for _ in range(servers)]
        async with pool(*started) as engine:
            await play(engine, 8, 2)
            yield engine, *started

    return connect


@pytest.mark.parametrize("servers", [1, 2])
async def test_histories_stay_cached_with_room_for_a_quarter(serving, monkeypatch, servers):
    async def prefilled(cache_tokens):
        async with serving(cache_tokens // servers, servers, reply_s=0.03) as (engine, *each):
            await play(engine, 200, 10, result=150)
            await asyncio.gather(*(play(engine, 200, 6 + number % 5, result=150) for number in range(24)))
            return sum(server.prefilled for server in each)

    needed, admitted = await prefilled(10**6), await prefilled(8500)
    monkeypatch.setattr(admission, "USABLE", math.inf)
    assert admitted < 1.3 * needed and await prefilled(8500) > 2 * needed


async def test_with_room_for_all_nothing_is_held(serving):
    async with serving(10**5, reply_s=0.2) as (engine, server):
        playing = asyncio.gather(*(play(engine, 500, 3) for _ in range(40)))
        while not playing.done():
            assert engine._admission.waiting == 0
            await asyncio.sleep(0)
    assert server.most_at_once == 40


async def test_single_turns_go_straight_to_the_servers_own_queue(pool, tiny_model):
    async with pool(server := CachingServer(tiny_model, cache_tokens=1000, reply_s=0.3)) as engine:
        await asyncio.gather(*(play(engine, 500, 1) for _ in range(10)))
    assert server.most_at_once == 10


async def test_a_groups_prompt_counts_once(serving):
    async with serving(3000, reply_s=0.3) as (engine, server):
        await asyncio.gather(*(play(engine, 1536, 1, seed=1) for _ in range(8)))
    assert server.most_at_once == 8


@pytest.mark.parametrize("size", [1500, 2500], ids=["large", "beyond the cache"])
async def test_small_prompts_do_not_pass_a_large_one(serving, size):
    async with serving(2000, reply_s=0.1) as (engine, server):
        await asyncio.gather(*(play(engine, opening, 2) for opening in (400, 400, size, *[300] * 6)))
    lengths = [len(request["input_ids"]) for request in server.requests]
    assert lengths.index(size) < lengths.index(300)


async def test_an_evals_episodes_go_first(serving):
    async with serving(1200, reply_s=0.1) as (engine, server):
        await asyncio.gather(play(engine, 900, 1), play(engine, 901, 1), play(engine, 902, 1, mode="eval"))
    assert [len(request["input_ids"]) for request in server.requests[-3:]] == [900, 902, 901]


async def test_a_server_is_not_left_idle_while_a_tool_runs(serving):
    async with serving(1200) as (engine, _), asyncio.timeout(20):
        with Talk(engine, 900) as in_a_tool:
            await in_a_tool.turn()
            await play(engine, 900, 2)
            await in_a_tool.turn()


async def test_the_youngest_waits_between_turns_when_the_others_grow(serving):
    async with serving(2000, reply_s=0.3) as (engine, _):
        with Talk(engine, 300) as old, Talk(engine, 301) as young:
            await asyncio.gather(old.turn(1000), young.turn(300))
            turns = [asyncio.create_task(each.turn()) for each in (old, young)]
            await until(lambda: engine._admission.waiting)
            await asyncio.gather(*turns)
    assert young.session.queued_s > 0.25 > old.session.queued_s


async def test_an_episode_that_is_cancelled_while_it_waits_leaves_nothing_behind(serving):
    async with serving(1200, reply_s=0.2) as (engine, server):
        first, second, third = (asyncio.create_task(play(engine, size, 1)) for size in (900, 901, 902))
        await until(lambda: engine._admission.waiting == 2)
        second.cancel()
        await asyncio.gather(first, third)
        assert not engine._admission.waiting and engine._admission._servers[server.url].tokens == 0
    assert 901 not in [len(request["input_ids"]) for request in server.requests]


async def test_a_request_that_outlives_its_episode_leaves_nothing_behind(serving):
    async with serving(1200) as (engine, server):
        with Talk(engine, 300) as ended:
            pass
        await ended.turn()
        assert not engine._admission._contexts and engine._admission._servers[server.url].tokens == 0


async def test_those_that_wait_move_on_when_their_server_is_lost(serving):
    async with serving(1200, 2, reply_s=0.1) as (engine, lost, left), asyncio.timeout(30):
        playing = asyncio.gather(*(play(engine, 900, 2) for _ in range(6)))
        await until(lambda: engine._admission.waiting)
        await asyncio.to_thread(lost.__exit__)
        await playing
    assert len(left.spans) >= 10


def waiting(turns=3, **env):
    return {"taskset": {"id": "waiting-env", "prompt_bytes": [700]}, "turns": (turns, turns), **env}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [({}, {"rollout_timeout_s": 1.5}), ({"agent": {"timeout": {"rollout": 1.5}}}, {})],
    ids=["ours", "the agent's"],
)
async def test_the_queue_is_on_no_deadline(serving, tiny_model, env, settings):
    args = config(model=tiny_model, env=waiting(**env), **settings)
    async with serving(1200, reply_s=0.1) as (engine, server), LocalhostLoop(args, engine=engine) as loop:
        groups = await asyncio.gather(*(loop.run(task, 1, "train") for task in loop.tasks(12)))
    assert server.busy_s() > 3 and {sample.status for [sample] in groups} == {Status.COMPLETED}


async def test_an_agents_own_time_still_counts(serving, tiny_model):
    args = config(model=tiny_model, env=waiting(20, agent={"timeout": {"rollout": 0.5}}))
    async with serving(10**6, reply_s=0.2) as (engine, _), LocalhostLoop(args, engine=engine) as loop:
        [sample] = await loop.run(loop.tasks(1)[0], 1, "train")
    assert sample.metadata["stop"] == "agent_timeout" and len(sample.turns) < 3


@pytest.mark.slow
def test_a_rollout_functions_requests_are_admitted_and_their_waits_given_back(scripted, tmp_path, hook, monkeypatch):
    from plain_rollouts import made_up

    async def rollouts(args, request):
        history = tokens(900, request.seed)
        for _ in range(3):
            history += (await request.engine.generate(history, {"max_tokens": 4})).tokens
        return await made_up(args, request)

    monkeypatch.setattr("harness.workers.caller.DEADLINE_MARGIN_S", 0)
    with CachingServer(scripted["model"], cache_tokens=1200, reply_s=0.1) as server:
        settings = {"engine": {"urls": [server.url]}, "rollout_function_path": hook(rollouts), "rollout_workers": 0}
        settings |= {"rollout_timeout_s": 1.5, "rollout_batch_size": 12, "steps": 2, "env": []}
        assert run_command("train", tmp_path, scripted | settings) == 0
    last = metrics(tmp_path / "run")[-1]
    assert last["time/rollout"] > 3 and last["rollout/failed_rate"] == 0


@pytest.mark.long
def test_a_function_around_the_loops_gets_their_waits_back(scripted, tmp_path, hook):
    class Preparing(VerifiersRolloutFn):
        async def __call__(self, *args):
            await asyncio.sleep(1.5)
            return await super().__call__(*args)

    with CachingServer(scripted["model"], lambda _, seed: str(seed), cache_tokens=1200, reply_s=0.1) as server:
        settings = {"engine": {"urls": [server.url]}, "env": waiting(4), "rollout_function_path": hook(Preparing)}
        settings |= {"rollout_timeout_s": 3, "rollout_batch_size": 6, "n_samples_per_prompt": 2, "steps": 1}
        assert run_command("train", tmp_path, scripted | settings) == 0
    [line] = metrics(tmp_path / "run")
    assert line["time/rollout"] > 4.5 and line["rollout/failed_rate"] == 0


@pytest.mark.slow
def test_two_workers_share_a_cache_and_start_no_more_episodes_than_it_can_take(scripted, tmp_path):
    env = waiting(6, result_bytes=150)
    env["taskset"]["prompt_bytes"] = [100]
    with CachingServer(scripted["model"], lambda _, seed: str(seed), cache_tokens=9000, reply_s=0.1) as server:
        settings = {"engine": {"urls": [server.url]}, "env": env, "rollout_workers": 2, "steps": 2}
        settings |= {"rollout_batch_size": 16, "n_samples_per_prompt": 2}
        assert run_command("train", tmp_path, scripted | settings) == 0
    _, second = metrics(tmp_path / "run")
    assert second["engine/cache_hit_rate"] > 0.6 and second["rollout/time/queue"] > second["rollout/time/model"] / 2


@pytest.mark.parametrize("kind", ["scripted", "sglang"])
async def test_a_server_tells_its_capacity_and_what_it_had_cached(kind, request, tiny_model, admin_key):
    with CachingServer(tiny_model, cache_tokens=16384) as scripted:
        url = request.getfixturevalue("sglang_url") if kind == "sglang" else scripted.url
        async with open_engine(config(model=tiny_model, engine={"urls": [url]})) as engine:
            assert engine.fleet.routes.capacities == {url: 16384}
            ledger.take()
            await play(engine, 640, 2, result=100, seed="contract")
    totals = ledger.take().totals
    assert 1380 < totals[ledger.PROMPT_TOKENS] <= 1384 and 640 <= totals[ledger.CACHED_TOKENS] <= 644
