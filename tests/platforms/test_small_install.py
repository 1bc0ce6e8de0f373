"""`requirements-inference.txt` is enough to run a model."""

import re
import tomllib
from importlib import metadata

import onnx
from paths import ROOT
from plain_models import SIZES, float_model
from processes import python

import autotune

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
SMALL = [line for line in (ROOT / "requirements-inference.txt").read_text().splitlines() if not line.startswith("#")]

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import autotune
from commands import command
from plain_models import SIZES, assert_right, float_model

sessions = [autotune.Session("m.onnx", "plan.json"), autotune.Session("m.onnx", best_of=True)]
for session in *sessions, autotune.InferenceSession("m.onnx"):
    assert_right(session, float_model(), SIZES[:1])
print(command("autotune compile m.onnx --plan plan.json -o compiled").status)
print(command("tune-network m.onnx").err, end="")
try:
    autotune.tune
except autotune.AutotuneError as error:
    print(error)
"""


def test_its_versions_are_the_package_s_own():
    assert set(SMALL) < set(DEPENDENCIES)


def test_it_runs_models_and_says_what_tuning_needs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(float_model(), "m.onnx")
    autotune.tune("m.onnx", budget=0, input_shape=SIZES[0]).save("plan.json")
    left_out = {re.match(r"[\w-]+", line)[0] for line in DEPENDENCIES if line not in SMALL}
    owners = metadata.packages_distributions()
    modules = [module for module, names in owners.items() if left_out.intersection(map(str.lower, names))]
    assert {"scipy", "optuna", "PIL"} < set(modules)
    ended = python("-c", PROGRAM, *modules)
    assert ended.returncode == 0, ended.stderr
    status, *messages = ended.stdout.splitlines()
    assert (status, len(messages)) == ("0", 2)
    assert all(re.search(r"this needs the library [\w.]+: install conv-autotune again", each) for each in messages)
