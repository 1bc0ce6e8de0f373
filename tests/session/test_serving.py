import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from handmade import Net
from paths import PYTHONPATH, ROOT
from small_models import chain, expected, image

from autotune import Session

CASES = ROOT / "tests/support/serving_cases.py"
LAYERS = (32, 3), (32, 3), (8, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model, x = tmp_path_factory.mktemp("serving"), chain((1, 16, 12, 12), LAYERS), image(8, 1, 16, 12, 12)
    onnx.save(model, folder / "m.onnx")
    onnx.save(chain(("batch", 16, 12, 12), LAYERS), folder / "free.onnx")
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", [expected(model, {"x": each}) for each in x])
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "case", re.findall(r"^def ([a-z]\w*_\w*)\(\):\n(?!    return)", CASES.read_text(), re.MULTILINE)
)
def test_in_a_process_of_its_own(folder, case):
    env = os.environ | {"PYTHONPATH": PYTHONPATH, "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    ended = subprocess.run([sys.executable, CASES, case], cwd=folder, env=env, capture_output=True, timeout=200)
    print(ended.stdout.decode())
    assert (ended.returncode, ended.stderr.decode()) == (0, "")


def test_every_kind_of_output_is_the_callers_own():
    net = Net()
    x = net.input(1, 8, 4, 4)
    y, constant = net.conv(x, 8, 8), net.constant([1.0, 2.0])
    outputs = y, net.Identity(y), net.Identity(x), net.Flatten(x), net.Identity(constant), net.Shape(x)
    session, feed = Session(net.model(*outputs, net.CumSum(y, np.array(1)))), net.feed()
    first = session.run(None, feed)
    kept, given = [each.copy() for each in first], feed["x0"].copy()
    for number, each in enumerate(first):
        each[...] = 7
        assert all(np.array_equal(a, b) for a, b in zip(first[number + 1 :], kept[number + 1 :], strict=True))
    assert np.array_equal(feed["x0"], given)
    assert all(np.array_equal(a, b) for a, b in zip(session.run(None, feed), kept, strict=True))
    assert all((each == 7).all() for each in first)
