import asyncio

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from qa_file.maths import same_value
from qa_file.reading import read_pairs

from harness.cli import main

PAIRS = [("Who, me?", "007"), ("Line one\nline two; é", "0")]
CLEAN = 'question,answer\n"Who, me?",007\n"Line one\nline two; é",0\n'

SAME = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": 'question;answer\nWho, me?;007\n"Line one\nline two; é";0\n',
    "tabs.tsv": 'question\tanswer\nWho, me?\t007\n"Line one\nline two; é"\t0',
    "case.CSV": CLEAN.replace("question,answer", " Question , ANSWER"),
    "blank.csv": "\n" + CLEAN.replace("007\n", "007\n,\n\n") + ",\n",
    "title.csv": 'My "quiz, 2024,\n,\n' + CLEAN,
    "joined.csv": CLEAN.replace("007\n", "007\nquestion,answer\n"),
    "bom.jsonl": '\ufeff{"Question": "Who, me?", "answer": "007"}\r\n\r\n'
    '{"question": "Line one\\nline two; é", "answer": 0}',
}


def read(path):
    return read_pairs(path, "question", "answer")


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them_give_the_same_tasks(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name].encode())
    assert read(tmp_path / name) == PAIRS


def test_parquet(tmp_path):
    pq.write_table(pa.table({"Question": ["a", "b", None], "answer": [42.0, 0.5, None]}), tmp_path / "q.parquet")
    assert read(tmp_path / "q.parquet") == [("a", "42"), ("b", "0.5")]


@pytest.mark.slow
async def test_math_is_graded_off_the_main_thread_too():
    assert await asyncio.to_thread(asyncio.run, same_value("0.5", r"\boxed{\frac{1}{2}}"))


async def test_answers_stay_as_written_and_0_can_be_right(tmp_path, play):
    path = tmp_path / "q.jsonl"
    path.write_text(
        '{"question": "a\u2028b", "answer": "007"}\n{"question": "c", "answer": 42.0}\n{"question": "d", "answer": 0}\n'
    )
    assert read(path) == [("a\u2028b", "007"), ("c", "42"), ("d", "0")]
    cases = [(0, "007", 1), (0, "7", 0), (2, "It is\nAnswer: 0.", 1), (2, "", 0), (1, "41 or 42", 0)]
    for task, reply, reward in cases:
        [sample] = await play("qa-file", [reply], task=task, env={"taskset": {"path": path}})
        assert sample.reward == reward


@pytest.mark.parametrize(("reply", "reward"), [(r"So \boxed{\frac{1}{2}}", 1), (r"\boxed{2}", 0), ("", 0)])
async def test_math_answers_are_compared_by_value(tmp_path, play, reply, reward):
    (tmp_path / "q.csv").write_text("question,answer\nHalf?,0.5\n")
    [sample] = await play("qa-file", [reply], env={"taskset": {"path": tmp_path / "q.csv", "grader": "math"}})
    assert sample.reward == reward


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.jsonl", b'{"question": "a", "answer": 1}\n\n{"question": ', "q.jsonl, line 3: not valid JSON"),
        ("q.jsonl", b'{"question": "a", "answer": [1]}', "line 1: the answer is a list"),
        ("q.jsonl", b'{"prompt": "a", "answer": 1}', "line 1: no 'question'"),
        ("q.csv", b'question,answer\n"a\nb",1\nc,\n', "line 4: the answer is empty"),
        ("q.csv", b"question,answer\nWho, me?,1\n", "line 2: more cells"),
        ("q.csv", b'question,answer\n"open,1\nb,2\n', "line 2: broken quoting"),
        ("q.csv", b"question,answer,Answer\na,1,2\n", "two columns"),
        ("q.csv", b"q,a\n1,2\n", "no header row"),
        ("q.csv", b"question,answer\ncaf\xe9,1\n", "line 2: not UTF-8"),
        ("q.csv", b"question,answer\n", "has no tasks"),
        ("q.parquet", b"text", "q.parquet"),
        ("q.xlsx", b"", "must end in"),
    ],
)
def test_a_broken_file_is_named_before_any_model_loads(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert main(["train", "qa-file", "--env.taskset.path", str(tmp_path / name), "--model", "/no/model"]) == 2
    assert message in capsys.readouterr().err
