import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from small_models import chain, configs_in_use, error, expected, forced, image, programs

import autotune
from autotune import AutotuneError, AutotuneWarning, Session
from autotune.jit.target import host_target
from autotune.runtime.thread_pool import ThreadPool
from autotune.system import cores

FIXED, FREE = chain(), chain(("batch", 8, "height", "width"))
X = image(1, 8, 12, 12)
FITS_ANY_TILE = host_target().isa == "avx512"  # the last layer has one vector of channels, and there are 32 registers


pytestmark = pytest.mark.usefixtures("two_cores")


@pytest.fixture
def plan():
    """Every layer by im2col, which is never a default, on two threads."""
    plan = forced(autotune.tune(FIXED, threads=2, budget=0), "im2col")
    return replace(plan, layers=tuple(replace(layer, threads=2, params={"rows": 24}) for layer in plan.layers))


def check(session, model=FIXED, x=X):
    assert error(session.run(None, {"x": x})[0], expected(model, {"x": x})) < 1e-5


def algorithms(session):
    return [config.algorithm for config in configs_in_use(session)]


def test_the_public_surface():
    assert all(getattr(autotune, name) for name in autotune.__all__)
    session = Session(FREE)
    assert public(session) == {"run", "get_inputs", "get_outputs", "close", "plan", "settled"}
    [port], [output] = session.get_inputs(), session.get_outputs()
    assert public(port) == public(output) == {"name", "type", "shape"}
    assert (port.name, port.type, port.shape) == ("x", "tensor(float)", ["batch", 8, "height", "width"])
    port.shape[1] = 5
    assert session.get_inputs()[0].shape[1] == 8


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_a_model_is_a_path_bytes_or_a_proto(tmp_path):
    onnx.save(FIXED, tmp_path / "m.onnx")
    for source in tmp_path / "m.onnx", str(tmp_path / "m.onnx"), FIXED.SerializeToString(), FIXED:
        check(Session(source))


@pytest.mark.parametrize(
    ("names", "feed", "cause"),
    [
        (None, {"x": image(1, 8, 12, 13)}, r"has shape \(1, 8, 12, 13\), but the model takes \(1, 8, 12, 12\)"),
        (None, {"x": X[0]}, "add a batch axis"),
        (None, {"x": X.astype(np.float64)}, "has type float64"),
        (None, {"x": "photo.jpg"}, "pass a NumPy array"),
        (None, {"image": X}, "no input 'image'"),
        (None, {}, "'x' is missing"),
        (None, X, "must be a dict"),
        (["z"], {"x": X}, "no output 'z'"),
        ("y", {"x": X}, "list of names"),
        (5, {"x": X}, "list of names"),
    ],
)
def test_a_bad_call_names_its_cause_and_spoils_nothing(names, feed, cause):
    session = Session(FIXED)
    with pytest.raises(AutotuneError, match=cause):
        session.run(names, feed)
    check(session)


def test_bad_arguments(plan, tmp_path):
    plan.save(path := tmp_path / "plan.json")
    path.write_text(path.read_text()[:200])
    for arguments, cause in (
        ({"plan": path}, r"plan\.json"),
        ({"plan": tmp_path / "absent.json"}, r"absent\.json"),
        ({"plan": {}}, "must be a Plan"),
        ({"threads": 0}, "threads must be"),
        ({"weights": tmp_path / "w.safetensors"}, "weights"),
    ):
        with pytest.raises(AutotuneError, match=cause):
            Session(FIXED, **arguments)
    with pytest.raises(AutotuneError, match="truncated"):
        Session(FIXED.SerializeToString()[:-500])


def test_the_plans_choices_are_the_code_that_runs(plan):
    """Even where two layers have the same shape."""
    knobs = [("im2col", {"rows": 24}), ("gemm", {"mc": 60}), ("winograd", {"m": "3x3"}), ("direct", {"block": 2})]
    layers = [replace(layer, algorithm=a, params=p) for layer, (a, p) in zip(plan.layers, knobs, strict=True)]
    session = Session(FIXED, replace(plan, layers=tuple(layers)))
    assert configs_in_use(session) == [layer.config for layer in layers]
    check(session)
    outputs = {Session(FIXED, forced(plan, name)).run(None, {"x": X})[0].tobytes() for name in ("direct", "winograd")}
    assert len(outputs) == 2  # they round differently


def test_a_run_is_one_native_call(plan, monkeypatch):
    session, step_tables, run = Session(FIXED, plan), [], ThreadPool.run
    monkeypatch.setattr(
        ThreadPool,
        "run",
        lambda thread_pool, step_table: (step_tables.append(step_table), run(thread_pool, step_table)),
    )
    check(session)
    assert [step_table.threads for step_table in step_tables] == [2]


def test_a_plan_for_another_network_is_used_only_where_it_fits(plan):
    model = chain(layers=((16, 3), (24, 3)))
    with pytest.warns(AutotuneWarning, match=r"1 of 2 layers are not in it.*'conv1' \(1x16x12x12->24") as caught:
        session = Session(model, plan)
    assert [warning.filename for warning in caught] == [__file__]
    assert [name == "im2col" for name in algorithms(session)] == [True, False]
    check(session, model)


def test_a_plan_from_another_cpu_is_not_used(plan):
    with pytest.warns(AutotuneWarning, match="another CPU.*'Example 9000' there"):
        session = Session(FIXED, replace(plan, machine=replace(plan.machine, cpu="Example 9000")))
    assert "im2col" not in algorithms(session)
    check(session)


def test_other_caches_and_cores_are_the_same_cpu(plan):
    session = Session(FIXED, replace(plan, machine=replace(plan.machine, l3_kb=1, cores=96)))
    assert set(algorithms(session)) == {"im2col"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"algorithm": "fft"}, "no algorithm 'fft'"),
        ({"algorithm": "winograd", "params": {}}, "winograd cannot take"),
        pytest.param(
            {"params": {"tile": "30x8"}}, "not legal", marks=pytest.mark.skipif(FITS_ANY_TILE, reason="it fits")
        ),
        ({"params": {"rows": -1}}, "rows must be"),
    ],
)
def test_settings_that_cannot_run_give_way_to_defaults(plan, change, cause):
    with pytest.warns(AutotuneWarning, match=cause):
        session = Session(FIXED, replace(plan, layers=(*plan.layers[:3], replace(plan.layers[3], **change))))
    assert algorithms(session) == ["im2col", "im2col", "im2col", "direct" if "algorithm" in change else "im2col"]
    check(session)


def test_threads_are_capped(plan, monkeypatch):
    assert {config.threads for config in configs_in_use(Session(FIXED, plan, threads=1))} == {1}
    monkeypatch.setattr(cores, "usable_cores", lambda: 1)
    with pytest.warns(AutotuneWarning, match="2 threads, but only 1"):
        session = Session(FIXED, plan)
    assert {config.threads for config in configs_in_use(session)} == {1}
    check(session)


def test_an_untuned_size_borrows_from_the_nearest():
    plan = autotune.tune(FREE, threads=1, budget=0, input_shape=[(1, 8, 8, 8), (1, 8, 32, 32)])
    small, large = forced(plan, "im2col").layers[:4], forced(plan, "gemm").layers[4:]
    session = Session(FREE, replace(plan, layers=small + large))
    for side, name in (8, "im2col"), (32, "gemm"):
        check(session, FREE, image(1, 8, side, side))
        assert set(algorithms(session)) == {name}
    for side, name, tuned in (10, "im2col", 8), (24, "gemm", 32):
        with pytest.warns(AutotuneWarning, match=f"borrow the nearest.*1x8x{side}x{side}.*as 1x8x{tuned}x{tuned}"):
            check(session, FREE, image(1, 8, side, side))
        assert set(algorithms(session)) == {name}
        check(session, FREE, image(1, 8, side, side))  # with no second warning


def test_sizes_share_one_program_and_its_packed_weights():
    model = chain(("batch", 8, "height", "width"), ((16, 1),))
    session = Session(model, threads=1)

    def program_for(*shape):
        check(session, model, image(*shape))
        [program] = programs(session)
        return program

    first = program_for(1, 8, 12, 12)
    [packed] = session._server.code.weights._packed.values()
    assert program_for(1, 8, 24, 13) is first
    second = program_for(2, 8, 12, 12)  # a batch is fixed until it varies
    for shape in (1, 8, 12, 12), (5, 8, 1, 1), (3, 8, 40, 7):
        assert program_for(*shape) is second
    assert [weights is packed for weights in session._server.code.weights._packed.values()] == [True]


def test_arrays_of_any_stride_or_order():
    session = Session(FIXED)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (
        np.asfortranarray(X),
        X[:, ::-1, :, ::-1],
        image(1, 8, 24, 36)[:, :, ::2, ::3],
        image(1, 12, 12, 8).transpose(0, 3, 1, 2),
        np.broadcast_to(X[:, :1], X.shape),
        X.astype(">f4"),
        unaligned,
    ):
        [y] = session.run(None, {"x": x})
        assert error(y, expected(FIXED, {"x": np.array(x, np.float32, order="C")})) < 1e-5


def test_outputs_are_the_callers_own():
    session, x = Session(FIXED), X.copy()
    [first] = session.run(["y"], {"x": x})
    kept = first.copy()
    session.run(None, {"x": -x})[0][:] = np.nan
    check(session)
    session.close()
    del session
    gc.collect()
    assert first.flags.c_contiguous
    assert np.array_equal(first, kept)
    assert np.array_equal(x, X)


def test_calls_from_several_threads(plan):
    session, inputs = Session(FIXED, plan), [image(*X.shape, seed=seed) for seed in range(8)]
    alone = [session.run(None, {"x": x})[0] for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: session.run(None, {"x": x})[0], inputs * 20))
    assert np.array_equal(together, alone * 20)


def test_a_closed_session_says_so():
    with Session(FIXED) as session:
        check(session)
    session.close()
    with pytest.raises(AutotuneError, match="closed"):
        session.run(None, {"x": X})


DEPLOYED = """
import gc, os, sys, time
import numpy as np
import autotune
from autotune.system import cores

cores.usable_cores = lambda: 2
feed = {"x": np.ones((1, 8, 12, 12), np.float32)}
session = autotune.Session("m.onnx", plan="plan.json")
threads = set(os.listdir("/proc/self/task"))
[y] = session.run(None, feed)
[worker] = set(os.listdir("/proc/self/task")) - threads
assert not {"optuna", "sklearn", "joblib", "sqlite3", "onnxruntime"} & set(sys.modules)

with session._server.lanes[0].lock:  # as if another thread were in a run
    child = os.fork()
    if not child:
        same = np.array_equal(session.run(None, feed)[0], y)
        session.close()
        os._exit(0 if same else 1)
assert os.waitpid(child, 0)[1] == 0
assert np.array_equal(session.run(None, feed)[0], y)

del session
gc.collect()
while worker in os.listdir("/proc/self/task"):
    time.sleep(0.01)
left_open = autotune.Session("m.onnx", plan="plan.json")
left_open.run(None, feed)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_deployed_plan_loads_no_tuner_survives_a_fork_and_ends_its_threads(plan, tmp_path):
    onnx.save(FIXED, tmp_path / "m.onnx")
    plan.save(tmp_path / "plan.json")
    env = os.environ | {"AUTOTUNE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", DEPLOYED], cwd=tmp_path, env=env, check=True, timeout=300)
    assert not list(tmp_path.glob("*.db*"))


def test_output_names_may_be_any_iterable():
    session = Session(FIXED)
    for names in {"y": 0}.keys(), iter(["y"]), {"y"}, np.array(["y"]):
        [y] = session.run(names, {"x": X})
        assert error(y, expected(FIXED, {"x": X})) < 1e-5
