"""Small files that ask for too much, and files from later releases."""

import json
import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import onnx
import pytest
from commands import refusal
from handmade import Net, check
from onnx import AttributeProto, TensorProto, helper
from small_models import chain
from whole_graph import lower

from autotune import AutotuneError, Database, Plan, Session, tune
from autotune.costmodel import model_file
from autotune.costmodel.model_file import load_cost_model
from autotune.costmodel.space import Space
from autotune.errors import NewerFormatError, TooLargeError
from autotune.files.arrays import map_array, read_arrays
from autotune.graph.model import load_model
from autotune.jit.target import host_target
from autotune.system import cgroups, limits
from autotune.system.backends import SYSTEM
from autotune.tuning.shape_lists import read_shape_list

HUGE = 2**20
empty = helper.make_empty_tensor_value_info


@pytest.fixture
def no_code(monkeypatch):
    monkeypatch.setattr("autotune.runtime.linking.Library", lambda *_: pytest.fail("code was generated"))


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(SYSTEM, "free_bytes", lambda: 100 << 20)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return tune(chain(), threads=1, budget=0, db=tmp_path_factory.mktemp("db") / "db")


def ones(net, *shape):
    return net.ConstantOfShape(list(shape), value=helper.make_tensor("", TensorProto.FLOAT, [1], [1]))


BOMBS = {
    "ConstantOfShape": lambda net, x: ones(net, HUGE, HUGE),
    "Expand": lambda net, x: net.Expand(x, [HUGE, HUGE, 4, 4]),
    "Tile": lambda net, x: net.Tile(x, [HUGE, HUGE, 1, 1]),
    "Range": lambda net, x: net.Range(0, 2**40, 1),
    "Pad": lambda net, x: net.Pad(x, [0, 0, HUGE, HUGE] * 2),
    "reflection": lambda net, x: net.Pad(x, [0, 0, 0, 2**25] * 2, mode="reflect"),
    "Resize": lambda net, x: net.Resize(x, "", [1.0, 1.0, 1e9, 1e9]),
    "antialias": lambda net, x: net.Resize(x, "", "", [1, 1, 2**28, 1], antialias=1, mode="cubic"),
    "OneHot": lambda net, x: net.OneHot([0, 1], 2**40, [0.0, 1.0]),
    "broadcast": lambda net, x: net.Add(ones(net, HUGE, 1), ones(net, HUGE)),
    "Gather": lambda net, x: net.Gather(ones(net, 1, HUGE), np.zeros(4096, np.int64)),
    "Concat": lambda net, x: net.Concat(*[ones(net, HUGE)] * 4000, axis=0),
    "product": lambda net, x: net.MatMul(square := ones(net, 8192, 8192), square),
    "Einsum": lambda net, x: net.Einsum(*[ones(net, 4096)] * 3, equation="a,b,c->abc"),
    "pool": lambda net, x: net.MaxPool(x, kernel_shape=[HUGE, 1], pads=[HUGE - 1, 0] * 2),
    "pads": lambda net, x: net.conv(x, 1, 1, pads=[HUGE] * 4),
    "LRN": lambda net, x: net.LRN(ones(net, 1, 1, 1, 1), size=2**30),
    "window": lambda net, x: net.HannWindow(2**40),
    "empty": lambda net, x: net.Reshape(np.zeros(0, np.float32), [0, 2**40], allowzero=1),
    "rank": lambda net, x: net.Reshape(x, [16] + [1] * 20),
    "rank beyond NumPy's": lambda net, x: net.Expand(x, [1] * 40),
    "axis": lambda net, x: net.RMSNormalization(x, [1.0], axis=-(2**31)),
    "pattern": lambda net, x: net.RegexFullMatch(np.array(["a" * 60 + "!"], object), pattern="(a+)+"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_node_that_asks_for_too_much(bomb, no_code):
    net = Net(opset=23)
    model = net.model(BOMBS[bomb](net, net.input(1, 1, 4, 4)))
    model.graph.node[-1].name = "culprit"
    with pytest.raises(AutotuneError, match=r"'culprit'.*(limit|2\*\*31|MB of memory)"):
        Session(model)


def test_size_that_only_the_run_tells():
    net = Net()
    session = Session(net.model(net.ConstantOfShape(net.input(2, dtype=np.int64))))
    with pytest.raises(TooLargeError, match=r"2\*\*31"):
        session.run(None, {"x0": np.array([HUGE, HUGE])})
    assert session.run(None, {"x0": np.array([2, 3])})[0].shape == (2, 3)


def test_folding_adds_up(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOADING_WORK", 10_000)
    net = Net()
    parts = [ones(net, 3000) for _ in range(4)]
    assert Session(net.model(*parts[:3])).run(None, {})[0].sum() == 3000
    with pytest.raises(AutotuneError, match="constants folded"):
        Session(net.model(*parts))


@pytest.mark.parametrize("part", ["arena", "output", "constant", "weights"])
def test_more_memory_than_is_free(part, small_machine, no_code):
    net = Net()
    x = net.input(1, 1, 1024, 1024)
    made = {
        "arena": lambda: net.GlobalMaxPool(net.conv(x, 1, 32)),
        "output": lambda: net.Tile(x, [32, 1, 1, 1]),
        "constant": lambda: ones(net, 32, HUGE),
        "weights": lambda: net.Conv(net.input(1, 2048, 1, 1), net.input(8192, 2048, 1, 1)),
    }[part]
    with pytest.raises(TooLargeError, match="only 100 MB are free"):
        Session(net.model(made(), *[made()] * (part == "weights")))


def test_room_in_cgroups(sysfs):
    files = {
        "a": {"max": 1000, "current": 900, "stat": "anon 600\nactive_file 100\ninactive_file 200"},
        "a/b": {"max": "max", "current": 900},
        "memory/c": {"limit_in_bytes": 500, "usage_in_bytes": 450, "stat": "total_inactive_file 20"},
        "memory": {"limit_in_bytes": 2**63 - 4096, "usage_in_bytes": 450},
    }
    for group, values in files.items():
        (folder := sysfs / "fs/cgroup" / group).mkdir(parents=True, exist_ok=True)
        for name, value in values.items():
            (folder / f"memory.{name}").write_text(f"{value}\n")
    assert list(cgroups.rooms("0::/a/b\n4:memory:/c\n1:cpu:/a")) == [400, 70]
    (sysfs / "fs/cgroup/memory.max").write_text("9000")
    (sysfs / "fs/cgroup/memory/memory.limit_in_bytes").write_text("1450")
    (sysfs / "fs/cgroup/memory.current").write_text("8000")
    assert SYSTEM.free_bytes() == 1000


@pytest.mark.parametrize(("error", "message"), [(MemoryError, "not enough memory"), (RecursionError, "too deeply")])
@pytest.mark.parametrize(
    "place", ["graph.model._sorted", "compiler.passes.fusion.fuse", "compiler.executable.MemoryPlan"]
)
def test_exhaustion_is_explained(error, message, place, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(f"autotune.{place}", fail)
    with pytest.raises(AutotuneError, match=message):
        Session(chain())


def loop(net, trips, inside=lambda net, state: net.Add(state, 1.0)):
    body = Net()
    body.inputs = [empty(name) for name in ("turn", "going", "state")]
    graph = body.graph("going", inside(body, "state"))
    return net.node("Loop", trips, np.array(True), np.float32(0), body=graph)


def test_long_loops(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_STEPS", 50)
    monkeypatch.setattr(limits, "MAX_TRIPS", 200)
    net = Net()
    assert Session(net.model(loop(net, 10), loop(net, 200), loop(net, 200))).run(None, {}) == [10, 200, 200]
    for endless in loop(net, ""), loop(net, 20, lambda inner, _: loop(inner, 20)):
        session = Session(net.model(endless))
        with pytest.raises(AutotuneError, match="limit of 200 trips"):
            session.run(None, {})


def with_functions(depth, body, **attributes):
    """`body(name)` is each function's nodes, from `a` to `b`, given the name of the next."""
    net = Net()
    model = net.model(net.F0(net.input(1), domain="f", **attributes))
    model.opset_import.add(domain="f", version=1)
    for level in range(depth + 1):
        nodes = body(f"F{level + 1}") if level < depth else [helper.make_node("Relu", ["a"], ["b"])]
        model.functions.append(helper.make_function("f", f"F{level}", ["a"], ["b"], nodes, model.opset_import, ["g"]))
    return model


def call(name, source="a", result="b", **attributes):
    return helper.make_node(name, [source], [result], domain="f", **attributes)


def test_function_bombs():
    with pytest.raises(AutotuneError, match="limit of 100,000 nodes"):
        Session(with_functions(20, lambda name: [call(name, result="t"), call(name, "t")]))
    with pytest.raises(AutotuneError, match="limit of 24 nested"):
        Session(with_functions(1, lambda _: [call("F0")]))


def test_graph_that_doubles_as_it_is_passed_on(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 500)
    twice = helper.make_node("If", ["a"], ["b"])
    for name in "then_branch", "else_branch":
        twice.attribute.add(name=name, ref_attr_name="g", type=AttributeProto.GRAPH)
    first, doubled = (helper.make_graph([n], "", [], [empty("b")]) for n in (helper.make_node("Neg", "a", "b"), twice))
    with pytest.raises(AutotuneError, match="limit of 500 nodes"):
        Session(with_functions(10, lambda name: [call(name, g=doubled)], g=first))


@pytest.mark.parametrize("depth", [26, 60])
def test_deep_subgraphs_and_types(depth):
    net = Net()
    branching, typed = (net.model(net.input(1)) for _ in range(2))
    graph, kind = branching.graph, typed.graph.input[0].type
    for _ in range(depth):
        graph, kind = graph.node.add(op_type="If").attribute.add(name="then_branch").g, kind.sequence_type.elem_type
    graph.name, kind.tensor_type.elem_type = "last", 1
    # Past its own limit, an older protobuf does not say why it cannot parse.
    is_told = depth < 60 or tuple(map(int, version("protobuf").split(".")[:2])) >= (7, 37)
    for model in branching, typed:
        with pytest.raises(AutotuneError, match="limit of 24" if is_told else "limit of 24|damaged"):
            Session(model)


def test_long_formulas_do_not_exhaust_the_stack():
    net = Net()
    y = net.conv(x := net.input(1, 2, 3, 3), 2, 2)
    for _ in range(40):
        y = net.Mul(y, -1.0)
    check(net, y, net.Sum(*[x] * 1100))
    assert lower(load_model(net.model(y)), net.shapes).layers[0].weights.changes < 40


def test_sparse_tensor_of_a_huge_shape():
    model = chain()
    parts = helper.make_tensor("s", TensorProto.FLOAT, [1], [1]), helper.make_tensor("", TensorProto.INT64, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [HUGE, HUGE]))
    with pytest.raises(TooLargeError, match="sparse tensor 's'"):
        Session(model)


@pytest.mark.filterwarnings("ignore:the plan does not fit")
def test_plans_that_ask_for_too_much(plan, tmp_path, monkeypatch, small_machine, no_code):
    huge = replace(plan, sizes=(replace(plan.sizes[0], inputs={"x": (10**5, 8, 12, 12)}),))
    with pytest.raises(TooLargeError, match="MB are free"):
        Session(chain(("n", 8, 12, 12)), huge)
    plan.save(tmp_path / "plan.json")
    monkeypatch.setattr(limits, "MAX_PLAN_LAYERS", 3)
    with pytest.raises(AutotuneError, match="limit of 3 layers"):
        Plan.load(tmp_path / "plan.json")


def test_lists_and_spaces_that_ask_for_too_much(tmp_path, monkeypatch, small_machine):
    monkeypatch.setattr(limits, "MAX_LIST_ENTRIES", 99)
    (path := tmp_path / "file").write_text(f"--mb={'1,' * 9}1 " + "ic4oc4ih5kh3 " * 10)
    with pytest.raises(AutotuneError, match="limit of 99 entries"):
        read_shape_list(path)
    path.write_text("ic40000oc40000ih1kh1")
    with pytest.raises(AutotuneError, match="MB are free"):
        tune(path, db=tmp_path / "db")
    path.write_text("a." * 20000 + "a = 1")
    with pytest.raises(AutotuneError, match="dots in a line"):
        Space.load(host_target(), 1, files=[path])


def test_database_whose_schema_is_no_text(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "theirs.db")) as connection:
        connection.execute("CREATE TABLE t (a)")
    path.write_bytes(path.read_bytes().replace(b"CREATE TABLE", b"CREATE \xffABLE"))
    with pytest.raises(AutotuneError, match="is damaged"):
        Database(tmp_path / "ours.db").merge(path)


READERS = {
    "model": Session,
    "plan": lambda path: Session(chain(), path),
    "weights": lambda path: Session("resnet18", weights=path),
    "cost model": model_file.load_cost_model,
    "list": read_shape_list,
    "inputs": lambda path: read_arrays(path, "inputs file"),
    "array": lambda path: map_array(str(path), "array"),
}


@pytest.mark.parametrize("reader", READERS)
def test_pipes_and_devices_are_refused(reader, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in pipe, "/dev/zero":
        with pytest.raises(AutotuneError, match="a device or a pipe"):
            READERS[reader](path)


def test_pipe_from_the_shell(plan, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIPE_SECONDS", 0.05)
    source, sink = os.pipe()
    with pytest.raises(AutotuneError, match="did not end"):
        Plan.load(f"/dev/fd/{source}")
    monkeypatch.undo()
    plan.save(f"/dev/fd/{sink}")
    os.close(sink)
    assert len(Plan.load(f"/dev/fd/{source}").layers) == 4
    os.close(source)


def test_newer_plan_is_left_as_it_is(plan, tmp_path):
    plan.save(old := tmp_path / "old.json")
    (new := tmp_path / "new.json").write_text(text := json.dumps({"format_version": 99}))
    with pytest.raises(NewerFormatError, match="upgrade"):
        plan.save(new)
    assert "upgrade" in refusal(f"autotune plan pin {old} 1 -o {new}")
    assert new.read_text() == text


def test_newer_cost_model_is_left_as_it_is(tmp_path):
    np.savez(path := tmp_path / "new.npz", header=np.frombuffer(b'{"format_version": 99}', np.uint8))
    data = path.read_bytes()
    with pytest.raises(NewerFormatError, match="upgrade"):
        model_file.save_cost_model(model_file.shipped_model(), path)
    assert "upgrade" in refusal(f"autotune model train -o {path}")
    assert path.read_bytes() == data


def test_newer_onnx():
    by_ir, by_opset = chain(), chain()
    by_ir.ir_version, by_opset.opset_import[0].version = onnx.IR_VERSION + 1, onnx.defs.onnx_opset_version() + 1
    for model in by_ir, by_opset:
        with pytest.raises(NewerFormatError, match="upgrade the onnx package"):
            Session(model)


@pytest.mark.parametrize("read", [load_cost_model, lambda path: read_arrays(path, "inputs")])
def test_an_archive_that_claims_to_span_disks_is_refused(read, tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.zeros(4))
    data, locator = path.read_bytes(), b"PK\x06\x07" + bytes(12) + (2).to_bytes(4, "little")
    path.write_bytes(data[:-22] + locator + data[-22:])
    with pytest.raises(AutotuneError, match="damaged"):
        read(path)
