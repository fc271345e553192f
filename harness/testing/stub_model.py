"""A tokenizer and a chat template, with tool calls and reasoning, that need no download."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MARKERS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
_FOR_IMAGES = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_IMAGE_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 16,
    "merge_size": 2,
    "size": {"shortest_edge": 4 * 32**2, "longest_edge": 16_384 * 32**2},
}

# ChatML. As thinking models do, it keeps reasoning only since the user last spoke.
_TEMPLATE = """\
{%- set seen = namespace(last_user=-1) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set seen.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}
    {{- '<|im_start|>system\\nTools:\\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {%- if loop.first or loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
        {{- '\\n<tool_response>' + message.content + '</tool_response>' }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\\n' }}{% endif %}
    {%- else %}
        {{- '<|im_start|>' + message.role + '\\n' }}
        {%- if message.reasoning_content and loop.index0 > seen.last_user %}
            {{- '<think>' + message.reasoning_content + '</think>' }}
        {%- endif %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {%- set written = {'name': call.function.name, 'arguments': call.function.arguments} %}
            {{- '<tool_call>' + written | tojson + '</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def stub_model(*, vision: bool = False) -> str:
    """A folder to use as `model` with a scripted policy or server. It has one token per byte, and no weights.

    With `vision` it has four more tokens, and takes images as Qwen3-VL does.
    """
    return _folder(vision)


@functools.cache
def _folder(vision: bool) -> str:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = Path(tempfile.mkdtemp(prefix="harness-stub-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_MARKERS)
    if vision:
        tokenizer.add_special_tokens(_FOR_IMAGES)
        (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_vl"}))
        (folder / "preprocessor_config.json").write_text(json.dumps(_IMAGE_PROCESSOR))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)
