import contextlib
import json

import openai
import pytest

from harness import Status
from harness.adapter.client import _note_ignored
from harness.errors import UsageError
from harness.testing import trained_text
from tests.support import decode, probe, run_group


@pytest.fixture
def own(hook):
    return lambda fn, **seat: probe(agent={"harness": {"id": "function", "path": hook(fn)}, **seat})


async def test_a_function_streams_calls_tools_and_stays_one_branch(own):
    async def agent(client, messages, model):
        tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
        assert [listed.id async for listed in client.models.list()] == [model]
        message = (await client.chat.completions.create(model="any", messages=messages, tools=tools)).choices[0].message
        messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "seen"}]
        stream = await client.chat.completions.create(model="any", messages=messages, tools=tools, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) + "0"

    call = '<tool_call>{"name":"look",  "arguments":{"at":1}}</tool_call>'  # Not as the template would space it.
    [sample], _ = await run_group([call, "4"], own(agent))
    assert (sample.reward, len(sample.branches)) == (40, 1), sample.error
    assert trained_text(sample) == [call + "<|im_end|>", "4<|im_end|>"]


async def test_its_stop_and_max_tokens_hold_and_the_runs_sampling_wins(own, caplog):
    said = []

    async def agent(client, messages):
        for options in ({"stop": "STOP"}, {"max_tokens": 3}):
            reply = await client.chat.completions.create(model="m", messages=messages, temperature=0.1, **options)
            said.append((reply.choices[0].message.content, reply.choices[0].finish_reason))
            messages += [reply.choices[0].message, {"role": "user", "content": "go on"}]

    _note_ignored.cache_clear()
    [sample], policy = await run_group(["abSTOPcd", "123456"], own(agent))
    assert said == [("ab", "stop"), ("123", "length")]
    assert trained_text(sample) == ["abSTOP", "123"]
    assert "ab<|im_end|>" in decode(policy.prompts[1])
    assert caplog.text.count("its own temperature") == 1


async def test_a_resent_request_is_one_turn(own):
    async def agent(client, messages):
        for attempt in "01":
            await client.chat.completions.create(
                model="m", messages=messages, extra_headers={"x-stainless-retry-count": attempt}
            )

    [sample], policy = await run_group(["1", "2"], own(agent))
    assert (sample.metadata["turns"], len(policy.prompts), sample.reward) == (1, 1, 1)


async def test_an_engine_fault_fails_the_run_even_if_the_agent_swallows_it(own):
    async def agent(client, messages):
        with contextlib.suppress(openai.APIError):
            await client.chat.completions.create(model="m", messages=messages)

    [sample], _ = await run_group([], own(agent))
    assert (sample.status, sample.cause) == (Status.FAILED, "engine")


async def test_an_agent_that_breaks_on_a_cut_reply_is_scored(own):
    async def agent(client, messages):
        reply = await client.chat.completions.create(model="m", messages=messages, max_tokens=3)
        json.loads(reply.choices[0].message.content)

    [sample], _ = await run_group(['{"a": 1}'], own(agent))
    assert (sample.status, sample.cause, sample.reward) == (Status.TRUNCATED, "max_tokens", 0)


async def test_limits_end_an_agent_that_never_does(own):
    async def agent(client, messages):
        while True:
            await client.chat.completions.create(model="m", messages=messages)

    [sample], _ = await run_group(lambda *_: "1", own(agent, max_turns=2))
    assert (sample.status, sample.reward, len(sample.branches)) == (Status.TRUNCATED, 1, 2)


async def test_a_function_of_the_wrong_shape_is_refused(own):
    with pytest.raises(UsageError, match="async def agent"):
        await run_group([], own(lambda client: None))


@pytest.mark.needs("bwrap")
async def test_a_command_in_a_box_reaches_the_model_and_not_the_task():
    program = """
import json, os, urllib.request as web
def call(url, body=None):
    request = web.Request(url, body, {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]})
    try: return web.urlopen(request).read()
    except web.HTTPError as error: return error.code
base = os.environ["OPENAI_BASE_URL"]
codes = [call(base[:-3] + route) for route in ("/task", "/state")]
messages = json.load(open(os.environ["TASK_MESSAGES_FILE"]))
messages.append({"role": "user", "content": f"{codes} {os.environ['TASK_PROMPT']}"})
assert b"data: [DONE]" in call(base + "/chat/completions", json.dumps({"messages": messages, "stream": True}).encode())
"""
    env = probe(
        loop="sandbox",
        agent={"harness": {"id": "command", "command": 'python3 -c "$CODE"', "env": {"CODE": program}}},
    )
    [sample], _ = await run_group(["5"], env)
    assert sample.reward == 5, sample.error
    assert [m["content"] for m in sample.messages] == ["Task 0", "[401, 401] Task 0", "5"]


@pytest.mark.needs("bwrap")
async def test_a_command_agent_that_a_limit_kills_is_scored():
    agent = {"harness": {"id": "command", "command": "for i in $(seq 60); do sleep 60 & done; wait"}}
    env = probe(loop="sandbox", sandbox={"max_processes": 16}, agent=agent)
    [sample], _ = await run_group([], env)
    assert (sample.status, sample.cause, sample.reward) == (Status.TRUNCATED, "sandbox_limit", 0), sample.error
