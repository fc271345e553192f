"""Errors are sorted by the exception that was raised. The tracebacks here are Python's own."""

import traceback

import pytest

from harness.runtime.error_text import describe
from harness.view.error_kinds import gist, kind_of

RAISED = "ValueError: no verdict"


def printed(code):
    try:
        exec(compile(code, "agent.py", "exec"))
    except Exception:
        return traceback.format_exc()


@pytest.mark.parametrize(
    "code",
    [
        "raise ValueError('no verdict')",
        "try: {}['score']\nexcept KeyError: raise ValueError('no verdict')",
        "try: {}['score']\nexcept KeyError as error: raise ValueError('no verdict') from error",
        "raise ExceptionGroup('in a TaskGroup', [ValueError('no verdict')])",
        "try: raise ValueError('no verdict')\nexcept ValueError as error: raise ExceptionGroup('all', [error])",
    ],
)
def test_a_traceback_goes_by_what_was_raised_however_it_was_wrapped(code):
    text = printed(code)
    of_an_agent = f"harness 'mine' exited 1: starting\n{text}"
    for error in (text, of_an_agent, text[50:], describe(RuntimeError(of_an_agent))):
        assert gist(error) == RAISED, error


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (printed("raise ValueError('no verdict\\nDetails: none')"), RAISED),
        (printed("class Stop(Exception): ...\nraise Stop"), "Stop"),
        ('not finished in 5 s\n  File "a.py", line 3, in f\n    await g()', "not finished in 5 s"),
        ("harness 'x' exited 1: loading\nTypeError: y is not a function\n    at z", "TypeError: y is not a function"),
        ("reward 'r': KeyError: 'a'\nValueError: quoted", "reward 'r': KeyError: 'a'"),
        ("", ""),
    ],
)
def test_other_errors_keep_their_telling_line(error, line):
    assert gist(error).rpartition(".")[2] == line


@pytest.mark.parametrize(
    ("pattern", "one", "other"),
    [
        ("request {} failed", "17", "12345"),
        ("box {} died", "3f2b8c1e-aaaa-4bcd-8123-0123456789ab", "abcdefab-1234-4bcd-a123-ba9876543210"),
        ("container {} is gone", "3f2b8c1eaaaa", "deadbeefcafe"),
        ("no reply to req_{}", "a1B2c3D4", "AbCdEfGhIjKlMnOpQrStUvWx"),
        ("<Box at 0x{}> broke", "7f3a2c", "7f99d0"),
        ("OSError: /tmp/{}/answer.txt", "tmpab_cdefg", "box-xyzzy"),
        ("cannot reach 127.0.0.1:{} after 1.5 s", "8000", "41234"),
        ("ValueError: invalid literal for int() with base 10: {}", "'seven'", '"I don\'t know"'),
        ("{} " + "word " * 100, "1", "1234567"),
    ],
)
def test_errors_that_differ_by_an_id_are_of_one_kind(pattern, one, other):
    assert kind_of(gist(pattern.format(one))) == kind_of(gist(pattern.format(other)))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("KeyError: 'score'", "KeyError: 'answer'"),
        ("KeyError: 7", "IndexError: 7"),
        ("Http404Error: x", "Http500Error: x"),
        ("Error code: 429 - wait", "Error code: 500 - wait"),
        ("harness 'x' exited 1", "harness 'x' exited 137"),
        ("expected float32", "expected float16"),
    ],
)
def test_others_are_not(one, other):
    assert kind_of(one) != kind_of(other)
