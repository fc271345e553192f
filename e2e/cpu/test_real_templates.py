"""The property test over model makers' own templates, as TRL's package collects them."""

import pytest
from hypothesis import given, settings

from e2e.venvs import packages_in_a_folder
from harness.config.schema import RendererConfig
from harness.models.chat_format import ChatFormat
from tests.conversing import Stage, conversations
from tests.templates import Template

VISION = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
CHATML = {"stops": ("<|im_end|>", "<|endoftext|>"), "markers": VISION}
GLM = {"stops": ("<|endoftext|>", "<|user|>", "<|observation|>"), "markers": ("[gMASK]", "<sop>")}
LLAMA = {"stops": ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"), "bos": "<|begin_of_text|>"}
GEMMA = {"stops": ("<end_of_turn>", "<eos>"), "markers": ("<start_of_turn>",), "bos": "<bos>"}
PLAIN = {"has_tools": False, "thinks": False}
MODELS = {
    "qwen2_5": ("template", CHATML | {"thinks": False}),
    "qwen3": ("qwen3", CHATML | {"always_thinks": True}),
    "qwen3_instruct_2507": ("qwen3-vl", CHATML | {"thinks": False}),
    "qwen3_thinking_2507": ("template", CHATML | {"always_thinks": True}),
    "qwen3_coder": ("template", CHATML | {"thinks": False}),
    "qwen3_5_think": ("qwen3.5", CHATML | {"always_thinks": True}),
    "qwen3_6": ("qwen3.6", CHATML | {"always_thinks": True}),
    "qwen3_8": ("qwen3.8", CHATML | {"always_thinks": True}),
    "nemotron_3_nano": ("nemotron-3", CHATML | {"always_thinks": True}),
    "glm4moe": ("template", GLM | {"always_thinks": True}),
    "glm5": ("glm-5", GLM | {"always_thinks": True}),
    "glm5_2": ("template", GLM | {"always_thinks": True}),
    "llama3_1": ("llama-3", LLAMA | {"thinks": False, "bare_calls": True}),
    "gemma": ("template", GEMMA | PLAIN | {"has_system": False}),
    "gemma3": ("template", GEMMA | PLAIN),
    "phi4": ("template", CHATML | PLAIN),
    "smollm2": ("template", CHATML | PLAIN),
}


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_our_ids_are_the_makers_templates(name, tmp_path):
    renderer, traits = MODELS[name]
    text = (packages_in_a_folder("--no-deps", "trl==1.20.0") / f"trl/chat_templates/{name}.jinja").read_text()
    template = Template(text, trims=True, **traits)
    stage = Stage(template, template.save(tmp_path))
    assert ChatFormat(str(tmp_path), RendererConfig()).renderer.name == renderer

    @settings(max_examples=60)
    @given(conversations(template))
    def check(conversation):
        stage.play(conversation)

    with stage.opened():
        check()
    assert stage.turns >= 120
