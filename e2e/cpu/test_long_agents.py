"""Other people's agents outlive their context, and their libraries train with structured output, with no network."""

import json
import sys

import pytest

from harness import Status, read_rollouts
from harness.testing import ScriptedServer, tool_call
from harness.view.transcript import transcript_of
from tests.helpers.real_agents import as_documented
from tests.helpers.support import ANY_GAP, decode, make_tiny_model, metrics, probe, run_command, run_group
from tests.helpers.venvs import cached, run, venv_with

pytestmark = [pytest.mark.long, pytest.mark.needs("bwrap")]

ASKS_FOR_A_SUMMARY = ("CONTEXT CHECKPOINT COMPACTION", "Respond with TEXT ONLY")


def verifiers_bash():
    """Its packages come from a folder. uv resolves for every platform, so Windows' own must be there too."""

    def install(folder):
        pip = [sys.executable, "-m", "pip"]
        run(*pip, "install", "--target", folder, "uv")
        download = [*pip, "download", "--dest", folder / "wheels"]
        run(*download, "openai==2.54.0", "mcp==2.0.0", "httpx", "httpx2", "tenacity", "certifi", "colorama")

    folder = cached("the bash agent", install)
    env = {"UV_DEFAULT_INDEX": "file:///tmp", "UV_FIND_LINKS": "/home/agent/.local/wheels"}
    mounts = [f"{folder}:/home/agent/.local", sys.base_prefix]
    return {"loop": "sandbox", "sandbox": {"mounts": mounts}, "agent": {"harness": {"id": "bash", "env": env}}}


def turn_texts(sample):
    return [decode(sample.branches[at].tokens[start:end]).removesuffix("<|im_end|>") for at, start, end in sample.turns]


@pytest.mark.needs("micromamba")
@pytest.mark.parametrize(
    ("setup", "tool", "key", "context"),
    [
        pytest.param(verifiers_bash, "bash", "command", 50_000, id="Verifiers' bash"),
        pytest.param(lambda: as_documented(".bin/codex"), "exec_command", "cmd", 60_000, id="Codex CLI"),
        pytest.param(lambda: as_documented(".bin/claude"), "Bash", "command", 130_000, id="Claude Code"),
        pytest.param(lambda: as_documented("vf-node"), "exec_command", "cmd", 70_000, id="Codex over ACP"),
        pytest.param(
            lambda: as_documented("vf-node", ('"codex"', '"claude-code"')),
            *("Bash", "command", 130_000),
            id="Claude Code over ACP",
        ),
    ],
)
async def test_an_agent_compacts_twice_and_every_turn_trains(setup, tool, key, context):
    calls = (tool_call(tool, **{key: f"echo {number} >> done; seq 1500"}) for number in range(21))
    said = []

    def reply(prompt, seed):
        is_asked = any(words in prompt[-9000:] for words in ASKS_FOR_A_SUMMARY)
        said.append(f"<summary>Up to turn {len(said)}.</summary>" if is_asked else next(calls, "Done."))
        return said[-1]

    env = probe({"reward": "seq 0 20 | cmp - done"}, **setup())
    [sample], _ = await run_group(reply, env, mode="train", engine={"context_length": context}, rollout_timeout_s=300)
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1), sample.error
    assert turn_texts(sample) == said
    assert sum(sum(branch.loss_mask) for branch in sample.branches) == sum(end - at for _, at, end in sample.turns)
    summaries = [turn for turn, text in enumerate(said) if text.startswith("<summary>")]
    entries = transcript_of(sample)
    assert len(summaries) >= 2 and [entry.turn - 1 for entry in entries if entry.change == "compacted"] == summaries
    assert [entry.reply["content"] for entry in entries if entry.turn in summaries] == [said[at] for at in summaries]
    assert not any(entry.is_helper for entry in entries)


@pytest.mark.needs("micromamba")
async def test_codex_sheds_history_when_even_its_request_for_a_summary_overflows(caplog):
    calls = iter([tool_call("exec_command", cmd="seq 7000") * count for count in (1, 3, 3)])

    def reply(prompt, seed):
        return "Summary." if ASKS_FOR_A_SUMMARY[0] in prompt[-9000:] else next(calls, "Done.")

    env = probe({"reward": "constant"}, **as_documented("vf-node"))
    [sample], _ = await run_group(reply, env, engine={"context_length": 70_000})
    assert "maximum context length" in caplog.text
    assert sample.status == Status.COMPLETED and turn_texts(sample)[-2:] == ["Summary.", "Done."]


def program(code):
    """Returns an environment's table in which `code` is the agent. It must write 42 to the file `answer`."""
    venv = venv_with("litellm==1.115.1", "langchain-openai==1.8.11", "langchain-anthropic==1.9.3", "dspy==3.5.1")
    variables = {"CODE": code, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    harness = {"id": "command", "command": f'{venv}/bin/python -c "$CODE"', "env": variables}
    sandbox = {"mounts": [str(venv), sys.base_prefix]}
    return probe({"reward": "grep -x 42 answer"}, loop="sandbox", sandbox=sandbox, agent={"harness": harness})


RECOVERS = """
import os, litellm
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

def with_litellm(model, **options):
    return lambda text: litellm.completion(model, [{"role": "user", "content": text}], **options)

clients = [
    (with_litellm("openai/policy"), litellm.ContextWindowExceededError),
    (with_litellm("anthropic/policy", api_base=os.environ["ANTHROPIC_BASE_URL"]), litellm.ContextWindowExceededError),
    (lambda text: litellm.responses(input=text, model="openai/policy"), litellm.ContextWindowExceededError),
    (ChatOpenAI(model="policy").invoke, ContextOverflowError),
    (ChatOpenAI(model="policy", use_responses_api=True).invoke, ContextOverflowError),
    (ChatAnthropic(model="policy").invoke, ContextOverflowError),
]
for ask, known in clients:
    try:
        ask("long " * 1000)
        raise SystemExit("it did not overflow")
    except known:
        ask("Short")
open("answer", "w").write("42")
"""


async def test_litellm_and_langchain_know_an_overflow_and_go_on():
    [sample], _ = await run_group(list("abcdef"), program(RECOVERS), engine={"context_length": 2000})
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1), sample.error
    assert turn_texts(sample) == list("abcdef")


LANGCHAIN = """
import os, pydantic
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

class Answer(pydantic.BaseModel):
    number: int

answer = MODEL.invoke(os.environ["TASK_PROMPT"])
open("answer", "w").write(str(answer.number))
"""
DSPY = """
import os, dspy

dspy.configure(lm=dspy.LM("openai/policy", cache=False), adapter=ADAPTER)
answer = dspy.Predict("question -> number: int")(question=os.environ["TASK_PROMPT"])
open("answer", "w").write(str(answer.number))
"""
PROGRAMS = {
    "LangChain": 'ChatOpenAI(model="policy").with_structured_output(Answer)',
    "LangChain, JSON mode": 'ChatOpenAI(model="policy").with_structured_output(Answer, method="json_mode")',
    "LangChain, Responses": 'ChatOpenAI(model="policy", use_responses_api=True).with_structured_output(Answer)',
    "LangChain, Messages": 'ChatAnthropic(model="policy").with_structured_output(Answer, method="json_schema")',
    "DSPy": "dspy.JSONAdapter()",
    "DSPy, falling back to JSON": "None",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_trains_with_structured_output(tmp_path, admin_key, name):
    """Of three rollouts, one is right, one is wrong, and one never gives JSON."""
    code = LANGCHAIN.replace("MODEL", PROGRAMS[name]) if "Lang" in name else DSPY.replace("ADAPTER", PROGRAMS[name])
    answers = [json.dumps({"number": 42}), json.dumps({"number": 7}), "Forty-two."]
    unplayed = iter(answers)

    def reply(prompt, seed):
        return next(unplayed, answers[-1]) if "Give your final answer as" in prompt else "No fields."

    model = make_tiny_model(tmp_path / "model", max_position_embeddings=8192)
    with ScriptedServer(model, reply, admin_key=admin_key) as server:
        settings = {"model": model, "env": program(code), "engine": {"urls": [server.url]}, "steps": 1}
        settings |= {"rollout_batch_size": 1, "n_samples_per_prompt": 3, "max_replacement_groups": 0}
        assert run_command("train", tmp_path, settings | {"trainer": ANY_GAP}) == 0
    samples = {turn_texts(sample)[-1]: sample for sample in read_rollouts(tmp_path / "run")}
    assert [(samples[text].status, samples[text].reward, samples[text].fate) for text in answers] == [
        (Status.COMPLETED, 1, "trained"),
        (Status.COMPLETED, 0, "trained"),
        (Status.TRUNCATED, 0, "trained"),
    ]
    [step] = metrics(tmp_path / "run")
    assert step["train/tokens"] == step["rollout/sampled_tokens"] and step["train/grad_norm"] > 0
