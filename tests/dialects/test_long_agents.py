"""The endpoint tells its context's size, lets an agent go on after an overflow, and forgets what nobody waited for."""

import asyncio
import json

import anthropic
import httpx
import openai
import pytest

from harness import Status
from harness.testing import ScriptedPolicy, ScriptedServer, tool_call, trained_text
from loops import LocalhostLoop, SandboxLoop
from tests.helpers.dialects import EVERY_DIALECT, conversing
from tests.helpers.speakers import Chat, Messages, anthropic_client
from tests.helpers.support import chat_endpoint, config, probe, run_group
from tests.helpers.templates import Template, jinja, raising

REFUSALS = (openai.BadRequestError, anthropic.BadRequestError)
SMALL = {"engine": {"context_length": 1000}}
LONG = "x" * 1000


async def as_agent(hook, agent, replies, **settings):
    env = probe(agent={"harness": {"id": "function", "path": hook(agent)}})
    [sample], _ = await run_group(replies, env, **settings)
    return sample


async def test_the_contexts_size_is_where_each_sdk_looks(hook):
    async def talk(speaker):
        clients = speaker.client, anthropic_client(speaker.client)
        listed = [[model async for model in client.models.list()] for client in clients]
        return listed, [await client.models.retrieve("any/name") for client in clients]

    (([listed], [anthropics]), named), _, _ = await conversing(hook, Chat, talk, [], **SMALL)
    assert [card.max_model_len for card in (listed, named[0])] == [1000, 1000]
    assert [card.max_input_tokens for card in (anthropics, named[1])] == [1000, 1000]


@EVERY_DIALECT
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("turns_before", [0, 1])
async def test_an_overflow_is_the_makers_error_and_a_shorter_prompt_goes_on(hook, kind, stream, turns_before):
    async def talk(speaker):
        for _ in range(turns_before):
            speaker.say("Go")
            await speaker.ask()
        speaker.say(LONG)
        with pytest.raises(REFUSALS) as raised:
            await speaker.ask()
        speaker.history[-1]["content"] = "Shorter"
        await speaker.ask()
        return raised

    replies = ["0"] * turns_before + ["1"]
    raised, sample, _ = await conversing(hook, kind, talk, replies, stream=stream, tools=(), **SMALL)
    error = raised.value
    if kind is Messages:
        assert error.body["error"]["message"].startswith("prompt is too long: 1")
        assert error.body["error"]["message"].endswith(" tokens > 999 maximum")
    else:
        assert error.code == "context_length_exceeded" and "maximum context length is 1000 tokens" in error.message
    assert (sample.status, sample.reward, len(sample.turns)) == (Status.COMPLETED, 1, turns_before + 1)
    assert LONG not in str(sample.conversations)


async def test_a_reply_that_the_context_cuts_says_so_in_messages(hook):
    async def talk(speaker):
        return await speaker.client.messages.create(
            model="m", max_tokens=4000, messages=[{"role": "user", "content": "Go"}]
        )

    reply, _, _ = await conversing(hook, Messages, talk, [LONG], **SMALL)
    assert reply.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("ending", ["raises", "swallows it", "raises after another request"])
@pytest.mark.parametrize(
    ("turns_before", "expected"),
    [(1, (Status.TRUNCATED, "context_length", 1)), (0, (Status.FAILED, "prompt_too_long", None))],
)
async def test_an_agent_that_ends_at_an_overflow_is_graded_if_the_model_had_a_turn(
    hook, ending, turns_before, expected
):
    async def agent(client):
        def ask(text):
            return client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])

        for _ in range(turns_before):
            await ask("Go")
        try:
            await ask(LONG)
        except openai.BadRequestError:
            if ending == "raises after another request" and turns_before:
                await ask("A helper's")
            if ending != "swallows it":
                raise

    sample = await as_agent(hook, agent, ["1", "1"], **SMALL)
    assert (sample.status, sample.cause, sample.reward) == expected


GIVES_UP = """
import json, os, urllib.request
def ask(seconds):
    body = json.dumps({"messages": [{"role": "user", "content": "Go"}], "stream": STREAM}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=seconds).read()
try:
    ask(1)
except OSError:
    ask(60)
"""


async def sdk_that_times_out(client):
    client = client.with_options(timeout=1, max_retries=5)
    await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Go"}])


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["an SDK resends it", pytest.param("a stream from a box", marks=pytest.mark.needs("bwrap"))]
)
async def test_a_request_that_was_given_up_is_aborted_on_the_server(hook, tiny_model, monkeypatch, how):
    requests, aborted, control = [], [], ScriptedServer._control

    async def recording(self, request):
        aborted.append((await request.json()).get("rid"))
        return await control(self, request)

    def hang_once(request):
        requests.append(request["rid"])
        return "hang" if len(requests) == 1 else None

    monkeypatch.setattr(ScriptedServer, "_control", recording)
    kind, harness = LocalhostLoop, {"id": "function", "path": hook(sdk_that_times_out)}
    if "box" in how:
        kind, harness = SandboxLoop, {"id": "command", "command": 'python3 -c "$CODE"'}
        harness["env"] = {"CODE": GIVES_UP.replace("STREAM", "True")}
    with ScriptedServer(tiny_model, ["0", "1"], fault=hang_once) as server:
        args = config(model=tiny_model, env=probe(agent={"harness": harness}), engine={"urls": [server.url]})
        async with kind(args) as loop:
            [sample] = await loop.run(loop.tasks(1)[0], 1, "eval")
    assert (sample.reward, trained_text(sample, tiny_model)) == (1, ["1<|im_end|>"]), sample.error
    assert len(requests) == 2 and list(filter(None, aborted)) == requests[:1]


async def test_a_reply_that_ends_after_the_run_has_stopped_is_not_trained(hook, monkeypatch):
    stopped, generate = asyncio.Event(), ScriptedPolicy._generate

    async def slow_for_one(self, tokens, *args):
        if len(tokens) > 100:
            await stopped.wait()
        return await generate(self, tokens, *args)

    async def agent(client):
        def ask(text):
            return client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])

        slow = asyncio.create_task(ask("x" * 100))
        await asyncio.sleep(0.05)
        await ask("Go")
        await asyncio.gather(ask("Over the limit"), return_exceptions=True)
        stopped.set()
        await slow

    monkeypatch.setattr(ScriptedPolicy, "_generate", slow_for_one)
    env = probe(agent={"harness": {"id": "function", "path": hook(agent)}, "max_turns": 1})
    [sample], policy = await run_group(["1", "0"], env)
    assert len(policy.prompts) == 2
    assert (sample.cause, sample.reward, trained_text(sample)) == ("max_turns", 1, ["1<|im_end|>"])


@pytest.mark.parametrize(
    ("reply", "limit", "is_provoked"), [("", 50, True), ("123456", 3, True), ("123456", 50, False)], ids=str
)
async def test_a_refusal_that_a_bad_reply_provoked_is_graded(hook, reply, limit, is_provoked):
    async def talk(speaker):
        speaker.say("Go")
        await speaker.ask(max_tokens=limit)
        with pytest.raises(anthropic.BadRequestError, match="start of the assistant's reply"):
            await speaker.ask()

    _, sample, _ = await conversing(hook, Messages, talk, [reply])
    assert sample.status == (Status.TRUNCATED if is_provoked else Status.FAILED)
    assert (sample.reward is not None) == is_provoked and "start of the assistant's reply" in sample.error


async def test_asking_again_for_a_tool_that_the_model_made_up_is_graded(hook):
    async def talk(speaker):
        speaker.say("Go")
        [call] = (await speaker.ask()).calls
        speaker.answer([(call, "no such tool")])
        with pytest.raises(openai.BadRequestError):
            await speaker.ask(tool_choice=speaker.choosing(call.name))

    _, sample, _ = await conversing(hook, Chat, talk, [tool_call("made_up")])
    assert (sample.status, sample.cause, sample.reward) == (Status.TRUNCATED, "agent_crash", 0)


@pytest.mark.parametrize(
    ("reply", "followup", "expected"),
    [("BAD", "More", (Status.TRUNCATED, "agent_crash")), ("Fine", "BAD", (Status.FAILED, "template"))],
)
async def test_a_template_that_raises_on_the_models_words_does_not_drop_it(hook, tmp_path, reply, followup, expected):
    async def agent(client):
        messages = [{"role": "user", "content": "Go"}]
        said = await client.chat.completions.create(model="m", messages=messages)
        again = [{"role": "user", "content": "Anew"}, said.choices[0].message, {"role": "user", "content": followup}]
        await client.chat.completions.create(model="m", messages=again)

    model = Template(jinja(guard=raising("m.content == 'BAD'"))).save(tmp_path)
    sample = await as_agent(hook, agent, [reply], model=model)
    assert (sample.status, sample.cause) == expected


async def test_an_endpoint_that_overflows_lets_the_agent_go_on_too(hook):
    async def agent(client):
        async with httpx.AsyncClient(trust_env=False, headers=client.auth_headers) as http:
            for text in ("Go", LONG, "Shorter", LONG):
                body = json.dumps({"messages": [{"role": "user", "content": text}]})
                await http.post(f"{client.base_url}chat/completions", content=body)

    def answer(body):
        return (400, "context_length_exceeded") if LONG in str(body) else "1"

    with chat_endpoint(answer) as (url, _):
        args = config(client={"base_url": url}, env=probe(agent={"harness": {"id": "function", "path": hook(agent)}}))
        async with LocalhostLoop(args) as loop:
            [sample] = await loop.run(loop.tasks(1)[0], 1, "eval")
    assert (sample.status, sample.cause, sample.reward) == (Status.TRUNCATED, "context_length", 1)
    assert sample.metadata["usage"] == {"prompt_tokens": 20, "completion_tokens": 6}


async def test_an_overflow_beside_a_request_that_is_answered_truncates_nothing(hook, monkeypatch):
    asked, refused = asyncio.Event(), asyncio.Event()
    generate = ScriptedPolicy._generate

    async def after_the_refusal(*args):
        asked.set()
        await refused.wait()
        return await generate(*args)

    async def agent(client):
        def ask(text):
            return client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])

        main = asyncio.create_task(ask("Go"))
        await asked.wait()
        with pytest.raises(REFUSALS):
            await ask(LONG)
        refused.set()
        await main

    monkeypatch.setattr(ScriptedPolicy, "_generate", after_the_refusal)
    sample = await as_agent(hook, agent, ["1"], **SMALL)
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1)
