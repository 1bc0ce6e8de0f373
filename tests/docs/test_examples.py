"""Each script in examples/ runs, and gives ONNX Runtime's answers."""

import numpy as np
import onnxruntime
import pytest
from doc_pages import run_line
from paths import ROOT

EXAMPLES = ROOT / "examples"
# The one that needs PyTorch is run in tests/pytorch.
SCRIPTS = sorted({path.name for path in EXAMPLES.glob("*.py")} - {"make_model.py", "from_pytorch.py"})


@pytest.mark.parametrize("script", SCRIPTS)
def test_example_classifies_the_samples(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_line(f"python '{EXAMPLES}/make_model.py' .")
    [logits] = onnxruntime.InferenceSession("model.onnx").run(None, {"image": np.load("samples.npy")})

    printed = run_line(f"python '{EXAMPLES / script}' model.onnx samples.npy")

    assert printed.splitlines()[-len(logits) :] == [f"class {best}" for best in logits.argmax(axis=1)]
    assert script in (EXAMPLES / "README.md").read_text()
