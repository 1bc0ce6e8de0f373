import runpy

import numpy as np
import pytest
import torch
from commands import refusal
from paths import ROOT
from torch import nn

import autotune
from autotune import AutotuneError, Session

torch.manual_seed(0)
MODULE = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
X = torch.randn(2, 3, 9, 9)


def check(session, x=X):
    [found] = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(found, MODULE(x).detach().numpy(), atol=1e-5)


def test_a_module_is_tuned_and_run_with_example_inputs():
    plan = autotune.tune(MODULE, example_inputs=(X,), inputs=[X], budget=0)
    assert (plan.model, len(plan.layers)) == ("Sequential", 2)
    session = Session(MODULE, plan, example_inputs=X, strict=True)
    for x in X, X.clone().requires_grad_(), X.transpose(2, 3), X.contiguous(memory_format=torch.channels_last):
        check(session, x)
    for x, cause in (X.double(), "has type float64"), (X.to("meta"), "dense one on the CPU"):
        with pytest.raises(AutotuneError, match=cause):
            check(session, x)


def test_programs_keep_their_free_sizes():
    program = torch.export.export(MODULE, (X,), dynamic_shapes=[dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)])
    for model in program, torch.onnx.export(program, verbose=False):
        check(Session(model), torch.randn(3, 3, 5, 14))


def test_a_program_whose_onnx_form_is_wrong_at_other_sizes_is_refused():
    module = nn.Sequential(MODULE, nn.AdaptiveAvgPool2d(3))
    free = [dict.fromkeys((2, 3), torch.export.Dim.AUTO)]
    program = torch.export.export(module, (torch.randn(1, 3, 8, 11),), dynamic_shapes=free)
    with pytest.raises(AutotuneError, match="right only where"):
        Session(program)


def test_what_is_missing_or_wrong_is_named():
    for model, examples, cause in (
        (MODULE, None, "needs example_inputs"),
        (nn.Conv2d(3, 4, 1), X, r"training mode.*\.eval\(\)"),
        (MODULE, torch.randn(2, 5, 9, 9), "cannot export the model to ONNX"),
        ("resnet18", X, "are for a torch.nn.Module"),
    ):
        with pytest.raises(AutotuneError, match=cause):
            Session(model, example_inputs=examples)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("save", "kind"),
    [
        (lambda path: torch.save(MODULE.state_dict(), path), "a PyTorch checkpoint"),
        (lambda path: torch.save(MODULE, path, _use_new_zipfile_serialization=False), "a PyTorch checkpoint"),
        (lambda path: torch.export.save(torch.export.export(MODULE, (X,)), path), "a program that torch.export saved"),
        (lambda path: torch.jit.trace(MODULE, X).save(path), "a TorchScript archive"),
    ],
)
def test_pytorch_s_files_are_called_what_they_are(tmp_path, save, kind):
    save(path := str(tmp_path / "model.pt2"))
    for program in "tune-network", "autotune bench":
        assert f"is {kind}, not an ONNX file" in refusal(program, path)


def test_the_example(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTUNE_PLANS", "")
    runpy.run_path(str(ROOT / "examples/from_pytorch.py"))
    assert capsys.readouterr().out.count("agrees with PyTorch") == 2
    assert "runs in PyTorch" not in caplog.text
