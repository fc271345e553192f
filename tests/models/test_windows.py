"""A long conversation's prompt, made from the one before, is the one that a rendering of the whole gives."""

from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.config.schema import RendererConfig
from harness.models.chat_format import ChatFormat
from harness.models.rendering import stubs
from harness.models.rendering.template import TemplateRenderer
from tests.support import probe, run_group
from tests.templates import TEMPLATES, Template, jinja

COUNTING = Template(jinja(header="'<|im_start|>' ~ m.role ~ loop.index ~ '\n'"))
KEEPS_THREE = Template(
    jinja(thought="'<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content and loop.revindex < 7")
)
WORDS = [*["a", " b\n", "\n"] * 10, "wrapped", "<think>inline</think>"]
exchanges = st.lists(
    st.tuples(st.sampled_from(["hm", "hm", "", " "]), st.booleans(), st.sampled_from(WORDS)), min_size=6, max_size=14
)


def conversation(exchanges, with_tools):
    messages = [stubs.SYSTEM, stubs.USER]
    for number, (thought, calls, words) in enumerate(exchanges):
        if calls and with_tools:
            pair = [stubs.calling([stubs.result(number)], text=words), stubs.result(number)]
        else:
            pair = [
                {"role": "assistant", "content": f"{words}{number}"},
                {"role": "user", "content": f"{number}{words}"},
            ]
        messages += [pair[0] | {"reasoning_content": thought} if thought else pair[0], pair[1]]
        if words == "wrapped":
            messages[-1]["content"] = "<tool_response>a</tool_response>"
    return messages


def check_windows(chat, examples=40):
    """Returns how many prompts came from a window."""
    made = []

    @settings(max_examples=examples)
    @given(exchanges)
    def check(exchanges):
        messages = conversation(exchanges, chat.shows_tools)
        tools = stubs.TOOLS if chat.shows_tools else None
        before = array("i", chat.render_now(messages[:-2], tools))
        if ids := chat.render_on_now(before, messages[:-2], messages[-2:], tools):
            assert ids.tolist() == chat.render_now(messages, tools)
            made.append(ids)

    check()
    return len(made)


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_template_a_window_gives_the_ids_of_the_whole(tmp_path, name):
    check_windows(ChatFormat(TEMPLATES[name].save(tmp_path), RendererConfig()))


def test_windows_serve_a_usual_template_and_none_that_looks_far_back(tmp_path):
    templates = {"usual": Template(jinja()), "counting": COUNTING, "keeping": KEEPS_THREE}
    made = {
        name: check_windows(ChatFormat(each.save(tmp_path / name), RendererConfig()))
        for name, each in templates.items()
    }
    assert made["usual"] > 5 and made["counting"] == 0


async def test_a_turn_that_drops_reasoning_renders_a_few_messages_however_long_the_run(monkeypatch):
    async def prompts():
        return (await run_group(["<think>hm</think>a"] * 30, probe(followups=["More"] * 29)))[1].prompts

    expected = await prompts()  # The first use also probes the template.
    sizes = []
    ids = TemplateRenderer.ids
    monkeypatch.setattr(
        TemplateRenderer, "ids", lambda self, messages, tools: sizes.append(len(messages)) or ids(self, messages, tools)
    )
    assert await prompts() == expected and max(sizes) < 10
    monkeypatch.setattr(ChatFormat, "render_on_now", lambda *_: None)
    assert await prompts() == expected and max(sizes) == 59


def test_no_window_is_made_where_a_template_reads_inside_a_message(tmp_path):
    """As Qwen's, this one does not take a wrapped result for the user's speaking, and so keeps the thoughts."""
    source = jinja().replace("m.role == 'user'", "m.role == 'user' and '<tool_response>' not in m.content")
    chat = ChatFormat(Template(source).save(tmp_path), RendererConfig())
    messages = conversation([("hm", False, "wrapped")] * 8, with_tools=False)
    before = array("i", chat.render_now(messages[:-2], None))
    assert chat.render_on_now(before, messages[:-2], messages[-2:], None) is None
