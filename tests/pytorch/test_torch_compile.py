import gc
import logging
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import autotune
from autotune.pytorch import weights
from autotune.pytorch.backend import compile_graph
from autotune.pytorch.capture import CapturedGraph


class Small(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.second, self.head = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.Linear(8, 4)
        self.between = between
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x):
        y = self.between(functional.max_pool2d(self.norm(self.first(x)).relu_(), 2))
        return self.head(self.second(y).mean((2, 3)).view(x.size(0), -1))


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def runs(monkeypatch):
    """The Session of each call that one served."""
    sessions, run = [], autotune.Session.run
    monkeypatch.setattr(autotune.Session, "run", lambda self, *rest: (run(self, *rest), sessions.append(self))[0])
    return sessions


def compiled(module, **options):
    return torch.compile(module, backend=compile_graph, **options)


def check(fast, module, *shape):
    x = torch.randn(*shape or (1, 3, 8, 8))
    torch.testing.assert_close(fast(x), module(x), rtol=1e-4, atol=1e-5)


def test_the_back_end_is_found_by_its_name_with_no_import():
    program = """
import sys, torch
module = torch.nn.Conv2d(3, 4, 3).eval()
with torch.inference_mode():
    x = torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(torch.compile(module, backend="autotune")(x), module(x))
assert "autotune.runtime.program" in sys.modules
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, "runs in PyTorch" in ended.stderr) == (0, False), ended.stderr


@pytest.mark.parametrize(("dynamic", "most"), [(None, 2), (True, 1)])
def test_twenty_sizes_need_at_most_two_compilations(runs, monkeypatch, dynamic, most):
    exports, export = [], CapturedGraph.export
    monkeypatch.setattr(CapturedGraph, "export", lambda *given: exports.append(1) or export(*given))
    fast = compiled(module := Small(), dynamic=dynamic)
    for number in range(20):
        check(fast, module, 1, 3, 9 + number, 50 - 2 * number + number % 2 * 20)
    assert (len(runs), len(exports), len(set(runs))) == (20, most, most)
    assert all(len(session._server.lanes[0].workspace.programs) == 1 for session in runs)


def test_a_float_that_changes_is_heeded(runs):
    fast = compiled(module := Small(), dynamic=True)
    for module.norm.eps in 1e-5, 0.5, 1e-5:
        check(fast, module)
    assert runs[0] is runs[2] is not runs[1]


def test_sizes_that_the_exporter_assumed_are_heeded(runs):
    fast = compiled(module := Small(lambda x: functional.adaptive_avg_pool2d(x, (3, 3)) * x.size(2)), dynamic=True)
    for height, width in (12, 18), (24, 12), (14, 22), (12, 18):
        check(fast, module, 1, 3, height, width)


def test_tensors_keep_their_layout_and_are_not_copied(runs, monkeypatch):
    module = nn.Conv2d(8, 8, 3).eval().to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 9, 10).contiguous(memory_format=torch.channels_last)
    feeds, checked = [], autotune.graph.model.Model.checked
    monkeypatch.setattr("autotune.graph.model.Model.checked", lambda *given: feeds.append(checked(*given)) or feeds[-1])
    found, expected = compiled(module)(x), module(x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_stride=True)
    [array] = feeds[-1].values()
    assert (array.ctypes.data, array.flags.c_contiguous, len(runs)) == (x.data_ptr(), True, 1)


CHANGES = {
    "load_state_dict": lambda module: module.load_state_dict(Small().state_dict()),
    "assigned": lambda module: module.load_state_dict(Small().state_dict(), assign=True),
    "a buffer": lambda module: module.norm.running_var.mul_(3),
    "one value through data": lambda module: module.second.weight.data[3, 2, 1, 1].add_(9),
    "new data": lambda module: setattr(module.head.weight, "data", torch.randn(4, 8)),
}


def test_weights_that_change_never_give_stale_answers(runs):
    fast = compiled(module := Small())
    check(fast, module)
    for change in CHANGES.values():
        change(module)
        check(fast, module)
        check(fast, module)
        assert runs[-1] is runs[-2] is not runs[-3]
    view = module.head.bias.detach().numpy()
    for _ in range(2):
        check(fast, module)
        view += 1
        check(fast, module)
    assert len(runs) == 1 + 2 * len(CHANGES) + 4


def test_unchanged_weights_are_not_read_again(monkeypatch):
    tensor = torch.randn(8)
    before = weights.contents_of(tensor)
    monkeypatch.setattr(weights, "xxhash", None)
    assert weights.contents_of(tensor) == before


def test_each_module_of_a_class_has_its_own_weights_until_it_is_freed(runs):
    modules = Small(), Small()
    for module in *modules, *modules:
        check(compiled(module), module)
    assert runs[0] is runs[2] is not runs[1] is runs[3]
    del module, modules, runs[:]
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each).__name__ == "_Weights" and each.sessions]


@pytest.mark.parametrize(
    "change",
    [lambda module: module.head.bias.add_(1), lambda module: setattr(module.norm, "running_mean", torch.randn(8))],
)
def test_weights_that_change_on_every_call_are_left_to_pytorch(runs, caplog, change):
    fast = compiled(module := Small())
    for _ in range(6):
        change(module)
        check(fast, module)
    assert (len(runs), caplog.text.count("weights change from each call")) == (3, 1)


def test_an_assertion_on_values_still_fails():
    exec("def checked(x):\n assert (x < 0).all(), 'too bright'\n return x", names := {})  # pytest would rewrite it
    with pytest.raises((AssertionError, RuntimeError), match="too bright"):
        compiled(Small(names["checked"]))(torch.randn(1, 3, 8, 8))


def test_a_graph_break_gives_eager_s_answers(runs):
    fast = compiled(module := Small(lambda x: x * (2 if x.sum() > 0 else 3)))
    for side in 8, 10:
        check(fast, module, 1, 3, side, side + 4)
    assert runs


def in_place(x):
    COUNT.add_(1)
    return x * COUNT


COUNT = torch.zeros(())


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda x: torch.special.bessel_j0(x), "cannot export"),
        (lambda x: x + torch.rand_like(x), "random numbers"),
        (in_place, "in place"),
    ],
)
def test_what_it_cannot_take_runs_in_pytorch_with_a_reason(runs, caplog, between, reason):
    fast, x, results = compiled(module := Small(between)), torch.randn(1, 3, 8, 8), []
    for function in fast, module:
        torch.manual_seed(1)
        COUNT.zero_()
        results.append([function(x), function(x), COUNT.clone()])
    torch.testing.assert_close(*results)
    assert (runs, caplog.text.count("runs in PyTorch"), reason in caplog.text) == ([], 1, True)


def test_gradients_flow_as_in_eager(runs, caplog):
    module, x, gradients = Small().train(), torch.randn(2, 3, 8, 8), []
    with torch.enable_grad():
        for function in compiled(module), module:
            gradients.append(torch.autograd.grad(function(x).sum(), module.first.weight))
    torch.testing.assert_close(*gradients)
    assert (runs, "need gradients" in caplog.text) == ([], True)


def test_a_module_s_plan_is_found_in_the_folder(runs, tmp_path, monkeypatch, caplog):
    module, x = Small(), torch.randn(1, 3, 8, 8)
    options = {"budget": 0, "threads": 1, "algorithms": "im2col"}
    autotune.tune(nn.Conv2d(3, 8, 3, padding=1).eval(), example_inputs=x, **options).save(f"{tmp_path}/")
    (plan := autotune.tune(module, example_inputs=x, **options)).save(f"{tmp_path}/")
    monkeypatch.setenv("AUTOTUNE_PLANS", str(tmp_path))
    caplog.set_level(logging.INFO)
    check(fast := compiled(module), module)
    with warnings.catch_warnings(action="ignore"):
        check(fast, module, 1, 3, 10, 12)
    assert [[layer.algorithm for layer in session.plan.layers] for session in runs] == [
        ["im2col"] * len(plan.layers)
    ] * 2
