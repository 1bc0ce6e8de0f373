"""A quick, seeded part of the campaign in fuzzing.py, and that the campaign sees each kind of fault."""

import re
import signal

import fuzzing
from processes import python


def test_mutated_inputs_give_results_or_our_errors():
    # The standard's cases take several seconds to collect.
    ended = python(fuzzing.__file__, "--count", "350", "--without", "operator")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ended.stdout.count(" inputs, ") == 13
    assert re.search(r"all: .* \d\d ran natively, \d+ refused, \d\d result", ended.stdout)


def test_faults_are_caught():
    cases = """
import os, fuzzing
from autotune import Session  # here, so that no case's second goes on importing it
uses = lambda: 1 / 0, os.abort, lambda: sum(range(10**15)), lambda: bytearray(2**32), lambda: Session(1), int
for outcome, detail in fuzzing.outcomes([(lambda _, use=use: use, 0) for use in uses], seconds=1):
    print(outcome, *detail.splitlines()[-1:])
"""
    assert python("-c", cases).stdout.splitlines() == [
        "FAULT ZeroDivisionError: division by zero",
        f"FAULT it died with {-signal.SIGABRT}",
        "FAULT it hung",
        "FAULT MemoryError",
        "refused",
        "result",
    ]
