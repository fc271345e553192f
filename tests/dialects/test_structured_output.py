"""The model is shown the format and samples freely. A reply that does not fit is its own mistake."""

import datetime
import json

import pydantic
import pytest

from harness import Status
from harness.adapter.output_format import fits
from harness.testing import tool_call, trained_text
from tests.helpers.dialects import conversing
from tests.helpers.speakers import Chat, Messages, Responses, anthropic_client
from tests.helpers.support import chat_endpoint, decode, probe, run_group

ASKED = [{"role": "user", "content": "Where?"}]


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(description="Such as 東京")
    size: int


async def chat(client):
    reply = await client.chat.completions.parse(model="m", messages=ASKED, response_format=Place)
    return reply.choices[0].message.parsed


async def responses(client):
    return (await client.responses.parse(model="m", input=ASKED, text_format=Place)).output_parsed


async def messages(client):
    parse = anthropic_client(client).messages.parse
    return (await parse(model="m", max_tokens=500, messages=ASKED, output_format=Place)).parsed_output


async def json_mode(client):
    reply = await client.chat.completions.create(model="m", messages=ASKED, response_format={"type": "json_object"})
    return Place(**json.loads(reply.choices[0].message.content))


async def playing(hook, ask, replies, then=lambda place: None):
    async def agent(client):
        then(place := await ask(client))
        return str(place.size)

    [sample], policy = await run_group(replies, probe(agent={"harness": {"id": "function", "path": hook(agent)}}))
    return sample, decode(policy.prompts[0])


@pytest.mark.parametrize("ask", [chat, responses, messages, json_mode])
async def test_a_reply_that_fits_reaches_the_agent_and_all_its_tokens_train(hook, ask):
    reply = '<think>Big.</think>{"city": "Oslo",  "size": 1}'
    sample, prompt = await playing(hook, ask, [reply])
    assert (sample.status, sample.reward, trained_text(sample)) == (Status.COMPLETED, 1, [f"{reply}<|im_end|>"])
    shown = "one JSON object" if ask is json_mode else '"description": "Such as 東京"'
    assert shown in prompt and shown in sample.messages[0]["content"]


@pytest.mark.parametrize("ask", [chat, responses, messages, json_mode])
@pytest.mark.parametrize("reply", ["Oslo", '```json\n{"city": "Oslo", "size": 1}\n```', "[1]", ""])
async def test_a_reply_that_does_not_fit_is_graded_and_trained(hook, ask, reply):
    sample, _ = await playing(hook, ask, [reply])
    assert (sample.status, sample.cause, sample.reward) == (Status.TRUNCATED, "agent_crash", 0)
    assert trained_text(sample) == [f"{reply}<|im_end|>"]


@pytest.mark.parametrize("ask", [chat, responses, messages])
async def test_a_crash_is_the_models_only_if_its_json_misses_the_schema(hook, ask):
    missing, _ = await playing(hook, ask, ['{"city": "Oslo", "size": "big"}'])
    fitting, _ = await playing(hook, ask, ['{"city": "Oslo", "size": 1}'], then=lambda place: 1 / 0)
    assert (missing.status, fitting.status) == (Status.TRUNCATED, Status.FAILED)


async def test_a_call_whose_arguments_miss_the_tools_schema_is_the_models_mistake(hook):
    async def ask(client):
        tools = [{"type": "function", "function": {"name": "Place", "parameters": Place.model_json_schema()}}]
        reply = await client.chat.completions.create(model="m", messages=ASKED, tools=tools)
        return Place.model_validate_json(reply.choices[0].message.tool_calls[0].function.arguments)

    sample, _ = await playing(hook, ask, [tool_call("Place", city="Oslo", size="big")])
    assert (sample.status, sample.cause) == (Status.TRUNCATED, "agent_crash")


async def test_a_format_on_every_turn_is_one_branch_and_the_same_in_each_dialect(hook):
    spec = {"type": "json_schema", "name": "place", "schema": Place.model_json_schema()}
    fields = {
        Chat: {"response_format": {"type": "json_schema", "json_schema": spec}},
        Responses: {"text": {"format": spec}},
        Messages: {"output_config": {"format": spec}},
    }

    async def talk(speaker):
        for words in ("Go", "Again"):
            speaker.say(words)
            await speaker.ask(extra_body=fields[type(speaker)])

    runs = [await conversing(hook, kind, talk, ["{}", "1"], system="Be brief") for kind in fields]
    assert all(len(sample.branches) == 1 and policy.prompts == runs[0][2].prompts for _, sample, policy in runs)
    assert decode(runs[0][2].prompts[1]).count("JSON schema") == 1


def test_a_schema_that_cannot_be_applied_blames_nobody_and_fetches_nothing():
    with chat_endpoint(lambda body: "") as (url, seen):
        assert fits("1", {"$ref": url}) and not seen
    assert fits("1", {"type": "no such type"}) and not fits("one", {"type": "no such type"})


class Review(pydantic.BaseModel):
    stars: int = pydantic.Field(le=5)
    day: datetime.datetime


@pytest.mark.parametrize("reply", ['{"stars": 9, "day": "2020-01-01T00:00:00"}', '{"stars": 1, "day": "tomorrow"}'])
async def test_a_reply_that_only_the_agents_parser_refuses_is_graded(hook, reply):
    async def ask(client):
        await anthropic_client(client).messages.parse(model="m", max_tokens=500, messages=ASKED, output_format=Review)

    sample, _ = await playing(hook, ask, [reply])
    assert (sample.status, sample.cause) == (Status.TRUNCATED, "agent_crash")


@pytest.mark.parametrize(("first", "status"), [("No JSON", Status.TRUNCATED), ("{}", Status.FAILED)])
async def test_a_reply_that_is_parsed_after_later_ones_is_still_to_blame(hook, first, status):
    async def ask(client):
        asked = {"model": "m", "messages": ASKED, "response_format": {"type": "json_object"}}
        for reply in [await client.chat.completions.create(**asked) for _ in range(2)]:
            json.loads(reply.choices[0].message.content)
        json.loads("The agent's own text")

    assert (await playing(hook, ask, [first, "{}"]))[0].status == status


@pytest.mark.parametrize("system", [None, "Be brief"])
async def test_a_dialogue_shows_the_format_once_and_only_while_it_is_asked_for(hook, system):
    async def agent(client, messages):
        asked = {} if messages[-1]["content"] == "In words" else {"response_format": {"type": "json_object"}}
        await client.chat.completions.create(model="m", messages=messages, **asked)

    harness = {"id": "function", "path": hook(agent)}
    env = probe(agent={"harness": harness}, followups=["And?", "More", "In words"], taskset={"system": system})
    [sample], policy = await run_group(["{}"] * 4, env)
    assert [decode(prompt).count("one JSON object") for prompt in policy.prompts] == [1, 1, 1, 0]
    assert len(sample.branches) == 2
