"""Small functions, the bugs that can be planted in each, and inputs to call them with."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    bugs: tuple[tuple[str, str], ...]
    """(right text, wrong text)"""
    arguments: Callable[[random.Random], list[Any]]


def _numbers(rng: random.Random, least: int = 0) -> list[int]:
    return [rng.randint(-9, 9) for _ in range(rng.randint(least, 8))]


def _text(rng: random.Random, letters: str) -> str:
    return "".join(rng.choices(letters, k=rng.randint(0, 10)))


PROGRAMS = (
    Program(
        "median",
        '''def median(values):
    """The middle value, or the mean of the two middle values."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
''',
        (("sorted(values)", "list(values)"), ("]) / 2", "]) // 2"), ("% 2 == 1", "% 2 == 0")),
        lambda rng: [_numbers(rng, 1)],
    ),
    Program(
        "window_sums",
        '''def window_sums(values, size):
    """The sum of every run of `size` neighbouring values."""
    sums = []
    for start in range(len(values) - size + 1):
        sums.append(sum(values[start : start + size]))
    return sums
''',
        (("- size + 1", "- size"), ("start + size]", "start + size - 1]"), ("[start :", "[0 :")),
        lambda rng: [_numbers(rng), rng.randint(1, 4)],
    ),
    Program(
        "insertion_point",
        '''def insertion_point(ordered, value):
    """The first index at which `value` can be inserted so that the list stays sorted."""
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        if ordered[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low
''',
        (
            ("] < value", "] <= value"),
            ("0, len(ordered)", "0, len(ordered) - 1"),
            ("high = middle\n", "high = middle - 1\n"),
        ),
        lambda rng: [sorted(_numbers(rng)), rng.randint(-9, 9)],
    ),
    Program(
        "run_lengths",
        '''def run_lengths(text):
    """A [character, count] pair for every run of equal characters."""
    runs = []
    for character in text:
        if runs and runs[-1][0] == character:
            runs[-1][1] += 1
        else:
            runs.append([character, 1])
    return runs
''',
        (("runs[-1][0]", "runs[0][0]"), ("[character, 1]", "[character, 0]"), ("[1] += 1", "[1] = 2")),
        lambda rng: [_text(rng, "aab")],
    ),
    Program(
        "merge_intervals",
        '''def merge_intervals(intervals):
    """Sorted [start, end] intervals, with those that overlap or touch joined."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
''',
        (
            ("start <= merged", "start < merged"),
            ("max(merged[-1][1], end)", "end"),
            ("sorted(intervals)", "intervals"),
        ),
        lambda rng: [[[start, start + rng.randint(0, 5)] for start in _numbers(rng)]],
    ),
    Program(
        "deepest_nesting",
        '''def deepest_nesting(text):
    """How deep the parentheses nest, or -1 if they are not balanced."""
    depth = deepest = 0
    for character in text:
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        if depth < 0:
            return -1
        deepest = max(deepest, depth)
    return deepest if depth == 0 else -1
''',
        (
            ("depth < 0", "depth <= 0"),
            ("max(deepest, depth)", "depth"),
            ("if depth == 0 else", "if depth >= 0 else"),
        ),
        lambda rng: [_text(rng, "()x")[:6]],
    ),
    Program(
        "best_gain",
        '''def best_gain(prices):
    """The most that buying once and selling later can gain, or 0."""
    best, lowest = 0, prices[0]
    for price in prices[1:]:
        best = max(best, price - lowest)
        lowest = min(lowest, price)
    return best
''',
        (("min(lowest, price)", "price"), ("0, prices[0]", "0, min(prices)"), ("prices[1:]", "prices[2:]")),
        lambda rng: [_numbers(rng, 1)],
    ),
    Program(
        "rotate",
        '''def rotate(values, steps):
    """The list moved `steps` places to the right, with what falls off put in front."""
    if not values:
        return []
    cut = len(values) - steps % len(values)
    return values[cut:] + values[:cut]
''',
        (
            ("steps % len(values)", "steps"),
            ("len(values) - steps", "steps"),
            ("values[:cut]", "values[: cut - 1]"),
        ),
        lambda rng: [_numbers(rng), rng.randint(0, 12)],
    ),
)
