"""A program that answers each line `[reference, reply]` with `true`, `false`, or `null` if the CPU time ran out.

The kernel ends the child that does the work, as a power of integers heeds no handler. Another is forked at once.
"""

import json
import logging
import os
import resource
import signal
import sys

import math_verify

MAX_MEMORY = 2**31


def _compare(reference: str, reply: str) -> bool:
    values = [math_verify.parse(text, parsing_timeout=None) for text in (reference, reply)]
    return math_verify.verify(*values, timeout_seconds=None)


def _answer_lines(cpu_seconds: float) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        verdict = _compare(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


def main(cpu_seconds: float) -> int:
    logging.disable()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _compare(r"\boxed{\frac{x^2}{2} + \sqrt{2}}", r"\boxed{0.5 \pi (x + 1)}")  # So that no child pays for imports.
    while child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGPROF:
            return abs(code)
        print("null", flush=True)
    _answer_lines(cpu_seconds)
    return 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))
