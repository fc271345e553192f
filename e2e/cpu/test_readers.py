"""transformers 4.57, transformers 5 and SGLang read a checkpoint as they read the model that it came from."""

import json
import shutil
import sys
from importlib.metadata import version

import pytest
import torch

from e2e.conformance import Bench
from harness.engines.start import open_engine
from harness.models.files import load_tokenizer, model_folder
from harness.models.loading import load_model
from tests.helpers.published import (
    END_OF_TURN,
    YARN,
    edit_json,
    files_in,
    make_base_model,
    make_published,
    read_by,
)
from tests.helpers.quick_sglang import forking_python
from tests.helpers.read_model import TOKENS
from tests.helpers.support import SMOL, call_server, config, run_command
from tests.helpers.venvs import venv_with

pytestmark = pytest.mark.long

ASKED = {"role": "user", "content": "Say yes."}
YES = [*load_tokenizer(config().model).encode("yes"), END_OF_TURN]


def taught(folder, model, steps=1, lr=1e-2, **settings):
    """Returns the checkpoint of a run of `harness sft`."""
    (folder / "data.jsonl").write_text(json.dumps({"messages": [ASKED, {"role": "assistant", "content": "yes"}]}))
    settings |= {"model": model, "device": "cpu", "steps": steps, "trainer": {"lr": lr}}
    assert run_command("sft", folder, settings | {"sft": {"data": folder / "data.jsonl", "batch_size": 1}}) == 0
    return folder / f"run/checkpoints/step-{steps}"


def logprobs_of(folder):
    with torch.no_grad():
        logprobs = load_model(str(folder), torch.float32)(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(TOKENS) - 1), TOKENS[1:]].tolist()


@pytest.fixture(scope="module", params=["4.57", "5"])
def python(request):
    if request.param == "5":
        return sys.executable
    return venv_with("transformers==4.57.6", f"torch=={version('torch').partition('+')[0]}") / "bin/python"


@pytest.fixture(scope="module", params=["its own YaRN", "our YaRN"])
def with_yarn(request, tmp_path_factory):
    """Returns a model as others should read it, and a checkpoint of it."""
    folder = tmp_path_factory.mktemp("yarn")
    source = make_published(folder / "scaled")
    if request.param == "its own YaRN":
        return source, taught(folder, source)
    shutil.copytree(source, folder / "plain")
    edit_json(folder / "plain/config.json", rope_scaling=None, max_position_embeddings=512)
    return source, taught(folder, folder / "plain", rope_scaling=YARN)


@pytest.fixture(scope="module")
def tuned_base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return taught(folder, make_base_model(folder / "model"), steps=20)


@pytest.fixture(scope="module")
def bench():
    with forking_python() as python:
        yield Bench("cpu", "float32", 1e-4, python)


def test_transformers_reads_it_as_the_source(python, with_yarn):
    source, checkpoint = read_by(python, *with_yarn)
    assert checkpoint["release"].startswith("5." if python == sys.executable else "4.57.")
    assert all(checkpoint[key] == source[key] for key in ("config", "tokenizer", "keys"))
    assert checkpoint["logprobs"] == pytest.approx(logprobs_of(with_yarn[1]), abs=1e-4)
    assert checkpoint["logprobs"] != pytest.approx(source["logprobs"], abs=0.1)


def test_sglang_reads_it_as_transformers_does(bench, with_yarn, tmp_path):
    request = {"input_ids": TOKENS, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
    with bench.server(str(with_yarn[1]), tmp_path) as url:
        scored = call_server(f"{url}/generate", request | {"logprob_start_len": 0})["meta_info"]["input_token_logprobs"]
    assert [logprob for logprob, *_ in scored[1:]] == pytest.approx(logprobs_of(with_yarn[1]), abs=1e-3)


def test_a_tuned_base_model_stops_under_transformers(python, tuned_base):
    [read] = read_by(python, tuned_base)
    assert read["reply"] == YES


@pytest.mark.parametrize("engine", ["embedded", "sglang"])
async def test_a_tuned_base_model_stops_on_an_engine_that_is_given_no_stop_token(bench, tuned_base, tmp_path, engine):
    tokenizer = load_tokenizer(str(tuned_base))
    prompt = tokenizer.encode(tokenizer.apply_chat_template([ASKED], tokenize=False, add_generation_prompt=True))
    settings = bench.settings(str(tuned_base)) if engine == "sglang" else {"model": str(tuned_base), "device": "cpu"}
    async with open_engine(config(**settings), tmp_path, training=False) as opened:
        reply = await opened.generate(prompt, {"max_tokens": 12, "temperature": 0})
    assert (list(reply.tokens), reply.finish_reason) == (YES, "stop")


def test_a_real_model_from_the_hub(python, tmp_path):
    saved = taught(tmp_path, SMOL, lr=1e-4, dtype="bfloat16")
    ours, theirs = files_in(saved), files_in(model_folder(SMOL))
    assert "README.md" in ours and [name for name in theirs if ours[name] != theirs[name]] == ["model.safetensors"]
    source, checkpoint = read_by(python, model_folder(SMOL), saved)
    assert all(checkpoint[key] == source[key] for key in ("config", "tokenizer", "keys"))
    assert checkpoint["logprobs"] == pytest.approx(logprobs_of(saved), abs=1e-3)
