from dataclasses import replace

import numpy as np
import onnx
import pytest
from commands import command, refusal
from small_models import chain, error, expected, image

import autotune
from autotune import AutotuneError, Session

MODEL = chain(("batch", 8, 12, 12), ((16, 3), (8, 1)))
COMMANDS = "compile m.onnx -o compiled", "bench m.onnx --runs 1", "run m.onnx x.npy"


@pytest.fixture(autouse=True)
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.save("x.npy", image(1, 8, 12, 12))
    return autotune.tune("m.onnx", budget=0, threads=1)


MISFITS = {
    "another CPU": lambda plan: replace(plan, machine=replace(plan.machine, cpu="another")),
    "are not in it": lambda plan: replace(plan, layers=plan.layers[:1]),
    "knobs that cannot run": lambda plan: replace(
        plan, layers=(replace(plan.layers[0], params={"x": 1}), plan.layers[1])
    ),
    "capping its threads": lambda plan: replace(plan, threads=999),
    "may not all use": lambda plan: replace(plan, cpus=(4000,)),
    "needs a plan": lambda plan: None,
}


@pytest.mark.parametrize("cause", MISFITS)
def test_any_misfit_is_an_error(plan, cause):
    with pytest.raises(AutotuneError, match=f"strict mode.*{cause}"):
        Session(MODEL, MISFITS[cause](plan), strict=True)


def test_a_size_that_was_not_tuned_is_refused_and_the_session_goes_on(plan):
    session, feed = Session(MODEL, plan, strict=True), {"x": image(1, 8, 12, 12)}
    for _ in range(2):
        with pytest.raises(AutotuneError, match="tuned at another size"):
            session.run(None, {"x": image(2, 8, 12, 12)})
    assert error(session.run(None, feed)[0], expected(MODEL, feed)) < 1e-5


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_fails_on_a_stale_plan(plan, line):
    plan.save("good.json")
    assert command(f"autotune {line} --strict --plan good.json").status == 0
    autotune.tune(chain(layers=((16, 3), (4, 1))), budget=0).save("stale.json")
    assert command(f"autotune {line} --plan stale.json").status == 0
    assert "are not in it" in refusal(f"autotune {line} --strict --plan stale.json")
    assert "needs a plan" in refusal(f"autotune {line} --strict")


def test_compiling_a_folder_fails_if_one_cpu_s_plan_is_stale(plan):
    replace(MISFITS["another CPU"](plan), digest="0" * 16).save("plans/")
    plan.save("plans/")
    assert "earlier 'm.onnx' for 'another'" in refusal(f"autotune {COMMANDS[0]} --strict --plan plans")


def test_a_folder_with_no_plan_for_this_cpu_is_an_error(plan):
    MISFITS["another CPU"](plan).save("plans/")
    for line in COMMANDS[1:]:
        assert "has no plan for this CPU" in refusal(f"autotune {line} --strict --plan plans")
