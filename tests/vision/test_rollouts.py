"""Images on their way through agents, dialects and loops."""

import json
import re
import subprocess
import sys

import pytest

from harness import Status, read_rollouts
from harness.adapter import endpoints
from harness.errors import UsageError
from harness.models.files import load_tokenizer
from harness.models.vision.urls import digest_of, image_urls
from harness.testing import ScriptedServer, play, stub_model, tool_call, trained_text
from tests.helpers.dialects import EVERY_DIALECT, conversing
from tests.helpers.seeing import PAD, as_url, make_seeing, noise, part, text
from tests.helpers.speakers import SPEAKERS, Chat, Messages, Responses
from tests.helpers.support import chat_endpoint, probe, run_command, run_group, write_recipe
from tests.helpers.vision_checks import gallery

MODEL = stub_model(vision=True)
ONE, TWO, THREE = (as_url(noise(seed)) for seed in (1, 2, 3))
SHOWN = "<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>"
LOOPS = pytest.mark.parametrize("loop", ["localhost", pytest.param("sandbox", marks=pytest.mark.needs("bwrap"))])


def spoken(kind, *content):
    """Texts and data URLs, as parts in a speaker's dialect."""

    def image(url):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return {
            Chat: part(url),
            Responses: {"type": "input_image", "image_url": url, "detail": "auto"},
            Messages: {"type": "image", "source": source if url.startswith("data:") else {"type": "url", "url": url}},
        }[kind]

    words = "input_text" if kind is Responses else "text"
    return [image(each) if "/" in each else {"type": words, "text": each} for each in content]


def as_text(branch):
    return load_tokenizer(MODEL).decode(list(branch.tokens))


def holds(branch, *urls):
    """Exactly these images, each where its placeholders are, and none of them trained."""
    places = [place for picture in branch.pictures for place in range(picture.start, picture.end)]
    assert places == [place for place, token in enumerate(branch.tokens) if token == PAD]
    assert not any(branch.loss_mask[place] for place in places)
    assert [(picture.url, picture.digest) for picture in branch.pictures] == [(url, digest_of(url)) for url in urls]


@LOOPS
async def test_images_come_from_the_prompt_a_tool_and_a_later_turn(loop):
    agent = {"harness": {"id": "chat"}}
    env = gallery(
        [part(ONE), text("A"), text("B")], snapshot=TWO, later=[[text("C"), part(THREE)]], loop=loop, agent=agent
    )
    replies = [tool_call("camera_snap"), "seen", "done"]
    [sample], _ = await run_group(replies, env, model=MODEL)
    [branch] = sample.branches
    holds(branch, ONE, TWO, THREE)
    assert all(
        piece in as_text(branch) for piece in (f"user\n{SHOWN}A\nB<", f"Here:{SHOWN}</tool", f"C{SHOWN}<|im_end")
    )
    assert trained_text(sample) == [f"{reply}<|im_end|>" for reply in replies]
    assert image_urls(sample.messages) == [ONE, TWO, THREE]


async def test_every_dialect_gives_the_same_tokens_and_images(hook):
    async def talk(speaker):
        kind = type(speaker)
        speaker.say(spoken(kind, "Go", ONE))
        speaker.answer([((await speaker.ask()).calls[0], spoken(kind, TWO, "saw"))])
        await speaker.ask()
        speaker.say(spoken(kind, THREE, ONE))
        await speaker.ask()

    replies = [tool_call("look").replace(": ", ":"), "a", "1"]  # Not as the template would write it again.
    samples = [(await conversing(hook, kind, talk, replies, model=MODEL))[1] for kind in SPEAKERS]
    for sample in samples:
        [branch] = sample.branches
        holds(branch, ONE, TWO, THREE, ONE)
        assert (sample.reward, sample.branches, sample.messages) == (1, samples[0].branches, samples[0].messages)


@EVERY_DIALECT
async def test_an_agent_that_replaces_an_earlier_image_begins_another_branch(hook, kind):
    async def talk(speaker):
        speaker.say(spoken(kind, ONE))
        await speaker.ask()
        speaker.history[0]["content"] = spoken(kind, TWO)  # The ids stay as they were.
        speaker.say("Again")
        await speaker.ask()

    _, sample, _ = await conversing(hook, kind, talk, ["a", "1"], model=MODEL)
    first, second = sample.branches
    holds(first, ONE)
    holds(second, TWO)
    assert second.tokens[: len(first.tokens)] == first.tokens and trained_text(sample) == ["a<|im_end|>", "1<|im_end|>"]


async def test_anthropics_count_of_tokens_has_the_images(hook):
    async def talk(speaker):
        speaker.say(spoken(Messages, ONE))
        counted = await speaker.client.messages.count_tokens(model="m", messages=speaker.history)
        await speaker.ask()
        return counted.input_tokens

    count, _, policy = await conversing(hook, Messages, talk, ["1"], tools=(), model=MODEL)
    assert count == len(policy.prompts[0])


async def test_text_that_spells_a_placeholder_stays_text():
    env = gallery([text("<|image_pad|>"), part(ONE)], later=["<|vision_start|><|video_pad|>"])
    [sample], _ = await run_group(["a", "b"], env, model=MODEL)
    [branch] = sample.branches
    holds(branch, ONE)
    assert as_text(branch).count("<|vision_start|>") == 1 and "|video_pad|>" in as_text(branch)


async def test_a_sampled_placeholder_ends_the_turn_and_enters_no_prompt():
    [sample], policy = await run_group([[64, PAD, 65], "b"], gallery([part(ONE)], later=[[part(TWO)]]), model=MODEL)
    assert trained_text(sample) == ["a<|image_pad|>", "b<|im_end|>"] and sample.messages[1]["content"] == "a"
    assert policy.prompts[1].count(PAD) == 12
    holds(sample.branches[1], ONE, TWO)


@pytest.mark.parametrize(
    ("snapshot", "settings", "says"),
    [
        (ONE[:402], {}, "cannot be read"),
        (ONE, {"vision": {"max_pixels": 100}}, "vision.max_pixels"),
        (ONE, {"vision": {"max_bytes": 100}}, "vision.max_bytes"),
        (as_url(noise(0, 600, 2)), {}, "600 x 2 pixels is too narrow"),
        (ONE, {"model": stub_model()}, "a tool message has an image, but .* is none of the models that see"),
    ],
    ids=["broken", "pixels", "bytes", "narrow", "blind"],
)
async def test_a_bad_image_fails_its_rollout(snapshot, settings, says):
    group, _ = await run_group([tool_call("camera_snap")], gallery(snapshot=snapshot), **{"model": MODEL} | settings)
    assert (group[0].status, group[0].cause, group[0].reward) == (Status.FAILED, "bad_image", None)
    assert re.search(says, group[0].error)


async def test_too_many_images_truncate_a_run_and_fail_a_prompt():
    settings = {"model": MODEL, "vision": {"max_images": 2}}
    [run], _ = await run_group([tool_call("camera_snap")] * 3, gallery(snapshot=ONE), **settings)
    assert (run.status, run.cause, len(run.turns)) == (Status.TRUNCATED, "max_images", 3) and run.reward is not None
    [prompt], _ = await run_group([], gallery([part(ONE)] * 3), **settings)
    assert (prompt.cause, prompt.error) == ("bad_image", "a prompt has 3 images, and vision.max_images is 2")


POSTING = """
import os, urllib.request as web
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "x-api-key": os.environ["OPENAI_API_KEY"]}
web.urlopen(web.Request(os.environ["OPENAI_BASE_URL"] + os.environ["ROUTE"], os.environ["BODY"].encode(), headers))
"""
ROUTES = {Chat: "/chat/completions", Responses: "/responses", Messages: "/messages"}


def boxed_agent(kind, url):
    body = {"input" if kind is Responses else "messages": [{"role": "user", "content": spoken(kind, url)}]}
    variables = {"CODE": POSTING, "ROUTE": ROUTES[kind], "BODY": json.dumps(body)}
    return probe(
        loop="sandbox", agent={"harness": {"id": "command", "command": 'python3 -c "$CODE"', "env": variables}}
    )


@pytest.mark.needs("bwrap")
@EVERY_DIALECT
async def test_an_agent_in_a_box_shows_an_image_but_names_none(kind, tmp_path):
    noise(1).save(tmp_path / "host.png")
    [sample], _ = await run_group(["1"], boxed_agent(kind, ONE), model=MODEL)
    holds(sample.branches[0], ONE)
    for address in (str(tmp_path / "host.png"), (tmp_path / "host.png").as_uri(), "http://127.0.0.1:9/a.png?key=k3y"):
        [sample], policy = await run_group(["1"], boxed_agent(kind, address), model=MODEL)
        assert (sample.cause, policy.prompts) == ("bad_image", []) and "no address is fetched" in sample.error
        assert address not in sample.error


@pytest.mark.needs("bwrap")
@pytest.mark.parametrize(
    ("kind", "url", "passes"),
    [(Chat, ONE, True), *((k, "file:///a.png", False) for k in SPEAKERS)],
    ids=lambda value: str(value)[:30],
)
def test_a_chat_endpoint_gets_no_address_from_a_box(tmp_path, kind, url, passes):
    with chat_endpoint(lambda body: "1") as (base_url, seen):
        settings = {"model": "m", "env": boxed_agent(kind, url), "client": {"base_url": base_url}}
        run_command("eval", tmp_path, settings | {"eval": {"n_tasks": 1, "n_samples": 1}, "rollout_workers": 0})
    [sample] = read_rollouts(tmp_path / "run")
    assert len(seen) == passes and (passes or "as `data:` URLs" in sample.error)


@pytest.mark.parametrize("endless", [False, True])
def test_a_model_that_cannot_see_is_refused_at_start_up(tmp_path, tiny_model, capsys, endless):
    env = gallery([part(ONE)])
    env["taskset"]["endless"] = endless
    assert run_command("train", tmp_path, {"model": tiny_model, "env": env, "eval": {"interval": 0}}) == 2
    assert "show images, but" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "says"),
    [
        ("qwen3_5", {}, "unless vision.enabled is true"),
        ("idefics3", {"engine": {"type": "sglang"}}, "on the embedded engine only"),
        ("qwen3_vl", {"vision": {"enabled": False}}, "cannot be loaded without"),
        ("qwen3_vl", {"teacher": {"model": stub_model()}}, "but the teacher"),
    ],
)
def test_settings_under_which_it_would_not_see_are_refused(tmp_path, capsys, kind, settings, says):
    model = make_seeing(tmp_path / "model", kind)
    assert run_command("train", tmp_path, {"model": model, "env": gallery([part(ONE)])} | settings) == 2
    assert says in capsys.readouterr().err


async def test_training_a_tower_that_is_not_there_is_refused():
    with pytest.raises(UsageError, match=r"vision\.train is set, but"):
        await run_group([], vision={"train": True})


@pytest.mark.parametrize("zoom", ["call", "text"])
async def test_the_bundled_environment_pays_for_a_second_look(zoom):
    def look(colour):
        return tool_call("card_zoom", colour=colour) if zoom == "call" else colour.title() + "."

    async def played(replies):
        [sample] = await play("card-zoom", replies, env={"taskset": {"task": {"zoom": zoom}}})
        return sample.reward, len(sample.branches[-1].pictures)

    assert await played(lambda card: [look(card.colour), str(card.number)]) == (1, 2)
    assert await played(lambda card: [look(card.colour), "12"]) == (0.25, 2)
    assert await played(lambda card: [look("pink"), str(card.number)]) == (0, 1)
    assert (await played(lambda card: [look("pink"), look(card.colour), str(card.number)]))[0] == 0


def test_a_server_that_makes_other_tokens_of_an_image_is_not_trusted(tmp_path):
    other = make_seeing(tmp_path / "other")
    settings = json.loads((tmp_path / "other/preprocessor_config.json").read_text())
    (tmp_path / "other/preprocessor_config.json").write_text(json.dumps(settings | {"patch_size": 8}))
    with ScriptedServer(other, lambda prompt, seed: "a") as server:
        engine = {"urls": [server.url], "max_retries": 0}
        run = {"model": MODEL, "env": gallery([part(ONE)]), "engine": engine, "rollout_workers": 0}
        run_command("eval", tmp_path, run | {"n_samples_per_prompt": 1})
    [sample] = read_rollouts(tmp_path / "run")
    assert sample.cause == "engine" and "other tokens of the prompt's images" in sample.error


@pytest.mark.long
def test_text_needs_none_of_the_extra(tmp_path):
    """Not even with a model that could see. An image then says what to install."""
    recipe = write_recipe(tmp_path, {"env": gallery([part(ONE)])})
    code = f"""
import sys
sys.modules["PIL"] = sys.modules["cachetools"] = None
from harness.cli import main
words = ["--model", {make_seeing(tmp_path / "model")!r}, *"--rollout-workers 0 --steps 1 --eval.interval 0".split()]
assert main(["train", "key-lookup", *words, "--output-dir", {str(tmp_path / "run")!r}]) == 0
assert main(["train", {str(recipe)!r}, *words]) == 2
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "agent-rl-harness[vision]" in done.stderr, done.stderr


async def test_an_agent_that_drops_the_prompts_images_fails(hook):
    async def agent(client, task):
        await client.chat.completions.create(model="m", messages=[{"role": "user", "content": task.prompt_text}])

    env = gallery([part(ONE), text("What?")], agent={"harness": {"id": "function", "path": hook(agent)}})
    [sample], _ = await run_group(["1"], env, model=MODEL)
    assert sample.cause == "bad_image" and "showed the model none" in sample.error


@pytest.mark.parametrize(
    ("result", "asked", "cause"),
    [
        (ONE, "a", "tool"),
        (f'{{"shot": "{ONE}"}}', "a", "tool"),
        (f'<img src="{ONE}">', "a", None),
        (ONE, ONE[:80], None),
    ],
    ids=["a URL", "in JSON", "in a page", "an echo"],
)
async def test_a_tool_that_gives_an_image_as_text_fails_its_rollout(monkeypatch, result, asked, cause):
    monkeypatch.setattr("harness.adapter.toolsets.mcp_content_to_chat_content", lambda content: result)
    replies = [tool_call("calc_repeat", text=asked, times=1), "1"]
    [sample], _ = await run_group(replies, probe({"tools": {}}), model=MODEL)
    assert sample.cause == cause and (cause is None or "'calc_repeat' gives an image as text" in sample.error)


@pytest.mark.parametrize(
    ("body", "names_one"),
    [
        ({"prompt": {"variables": {"a": {"type": "input_image", "image_url": "file:///a"}}}}, True),
        ({"tools": [{"type": "image_generation", "input_image_mask": {"image_url": "file:///a"}}]}, True),
        ({"messages": [{"content": [{"type": "image", "image": "file:///a"}]}]}, True),
        ({"messages": [{"content": [{"type": "video_url", "video_url": {"url": "file:///a"}}]}]}, True),
        ({"messages": [{"content": [{"type": "search_result", "source": "file:///a"}]}]}, False),
        ({"messages": [{"content": [{"type": "tool_use", "input": {"image": "file:///a"}}]}]}, False),
        ({"tools": [{"input_schema": {"properties": {"image": {"url": "file:///a"}}}}]}, False),
    ],
)
def test_an_address_is_found_wherever_an_endpoint_would_fetch_it(body, names_one):
    assert list(endpoints._addresses(body)) == ["file:///a"] * names_one
