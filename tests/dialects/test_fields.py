"""Every field of a request is honoured, harmless, or refused with a 400 that names it."""

from pathlib import Path

import anthropic
import httpx
import openai
import pytest

from harness import Status
from harness.adapter.dialects import DIALECTS
from tests.helpers.dialects import EVERY_DIALECT, conversing
from tests.helpers.speakers import Chat, Messages, Responses
from tests.helpers.support import decode
from tests.helpers.templates import like_qwen3

SCHEMA = {"type": "json_schema", "name": "a", "schema": "none"}
DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def sending(body):
    async def talk(speaker):
        speaker.say("Go")
        try:
            await speaker.ask(extra_body=body)
        except (openai.BadRequestError, anthropic.BadRequestError) as error:
            return error.message

    return talk


@pytest.mark.parametrize(
    ("kind", "body", "named"),
    [
        (Chat, {"n": 2}, "n"),
        (Chat, {"response_format": {"type": "regex"}}, "response_format"),
        (Chat, {"top_logprobs": 3}, "top_logprobs"),
        (Chat, {"guided_regex": "a"}, "guided_regex"),
        (Chat, {"chat_template_kwargs": {"style": "x"}}, "chat_template_kwargs.style"),
        (Chat, {"chat_template_kwargs": "x"}, "chat_template_kwargs"),
        (Chat, {"max_tokens": "many"}, "max_tokens"),
        (Chat, {"stop": [1]}, "stop"),
        (Chat, {"messages": []}, "messages"),
        (Chat, {"messages": [{"role": "function", "content": ""}]}, "messages[0].role"),
        (Chat, {"messages": user({"type": "file", "file": {}})}, "messages[0].content[0].type"),
        (Chat, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        (Chat, {"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        (Chat, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (Chat, {"tool_choice": "required", "tools": []}, "tool_choice"),
        (Responses, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (Responses, {"text": {"format": SCHEMA}}, "text.format"),
        (Responses, {"truncation": "auto"}, "truncation"),
        (Responses, {"include": ["message.output_text.logprobs"]}, "include"),
        (Responses, {"tools": [{"type": "code_interpreter"}]}, "tools[0].type"),
        (Responses, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (Responses, {"input": user({"type": "input_file", "file_data": ""})}, "input[0].content[0].type"),
        (Responses, {"input": [{"type": "reasoning", "encrypted_content": "g_A"}]}, "input[0].encrypted_content"),
        (Messages, {"output_config": {"format": SCHEMA}}, "output_config.format"),
        (Messages, {"mcp_servers": [{}]}, "mcp_servers"),
        (Messages, {"context_management": {"edits": [{"type": "compact"}]}}, "context_management.edits"),
        (Messages, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        (Messages, {"messages": [*user(), {"role": "assistant", "content": "{"}]}, "messages"),
        (
            Messages,
            {"messages": user({"type": "tool_result", "content": [DOCUMENT]})},
            "messages[0].content[0].content[0].type",
        ),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name_and_never_scored(hook, kind, body, named):
    message, sample, policy = await conversing(hook, kind, sending(body), [])
    assert f"`{named}`" in message and not policy.prompts
    assert (sample.status, sample.cause) == (Status.FAILED, "agent") and f"`{named}`" in sample.error


async def test_an_agent_may_do_without_what_was_refused(hook, caplog):
    async def talk(speaker):
        await sending({"n": 2})(speaker)
        await speaker.ask()

    _, sample, _ = await conversing(hook, Chat, talk, ["1"])
    assert sample.reward == 1 and "`n` is supported only as 1" in caplog.text


@pytest.mark.parametrize("content", [b"{", b"[]", b'{"messages": [{"role": "assistant", "tool_calls": [{}]}]}'])
async def test_a_malformed_body_gets_a_400(hook, content):
    async def talk(speaker):
        async with httpx.AsyncClient(trust_env=False, headers=speaker.client.auth_headers) as http:
            return await http.post(f"{speaker.client.base_url}chat/completions", content=content)

    response, _, _ = await conversing(hook, Chat, talk, [])
    assert response.status_code == 400


@pytest.mark.parametrize(("kind", "dialect"), list(zip((Chat, Responses, Messages), DIALECTS, strict=True)))
async def test_harmless_fields_change_no_token_and_overruled_ones_are_warned_of(hook, caplog, kind, dialect):
    def nested(values):
        return dict(
            (name.partition(".")[0], {name.partition(".")[2]: value}) if "." in name else (name, value)
            for name, value in values.items()
        )

    fields = dialect.fields
    _, _, plain = await conversing(hook, kind, sending({}), ["1"])
    for values in (
        dict.fromkeys(fields.harmless, "x"),
        fields.only,
        {"unheard_of": None},
        dict.fromkeys(fields.overruled, 3),
    ):
        assert "asks for its own" not in caplog.text
        refusal, sample, policy = await conversing(hook, kind, sending(nested(values)), ["1"])
        assert (refusal, sample.reward, policy.prompts) == (None, 1, plain.prompts)
    assert all(f"its own {name};" in caplog.text for name in fields.overruled)


@EVERY_DIALECT
async def test_a_request_may_switch_thinking_unless_the_run_has(hook, kind, tmp_path):
    talk = sending({"chat_template_kwargs": {"enable_thinking": False}})
    model = like_qwen3().save(tmp_path)
    _, _, policy = await conversing(hook, kind, talk, ["1"], model=model)
    assert decode(policy.prompts[0]).endswith("<think>\n\n</think>\n\n")
    refusal, _, _ = await conversing(hook, kind, talk, [], model=model, renderer={"enable_thinking": True})
    assert "`chat_template_kwargs.enable_thinking`" in refusal


def test_the_docs_list_every_field():
    page = (Path(__file__).parents[2] / "docs/reference/endpoint.md").read_text()
    for kind in ("honoured", "overruled", "harmless", "only"):
        row = next(line for line in page.splitlines() if line.lower().startswith(f"| {kind}"))
        for dialect, cell in zip(DIALECTS, row.split("|")[2:5], strict=True):
            assert set(cell.split("`")[1::2]) == set(getattr(dialect.fields, kind)), (kind, dialect.title)


async def test_a_refusal_that_ends_a_run_fails_it_even_if_the_agent_swallows_it(hook):
    async def talk(speaker):
        await sending({})(speaker)
        await sending({"n": 2})(speaker)

    _, sample, _ = await conversing(hook, Chat, talk, ["1"])
    assert (sample.status, sample.cause) == (Status.FAILED, "agent")
