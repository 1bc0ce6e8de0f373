"""Models with external data, and models that are damaged, invalid or unsupported."""

import contextlib
import os
import random
import shutil

import numpy as np
import onnx
import pytest
from handmade import Net, assert_close, oracle
from onnx import helper, numpy_helper
from whole_graph import lower

from autotune import AutotuneError, Session
from autotune.graph.model import load_model


def network():
    """Some of its weights are large enough to stay in the file, and one is in a Constant node."""
    net = Net()
    y = net.Relu(net.batch_norm(net.conv(net.input(1, 32, 6, 6), 32, 32), 32))
    y = net.Reshape(net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), [1, -1])
    return net, net.model(net.MatMul(y, net.Constant(value=numpy_helper.from_array(net.weights(288, 2)))))


def save_with_external_data(model, path, **options):
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True, **options)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(tmp_path, one_file):
    net, model = network()
    expected = oracle(model).run(None, feed := net.feed())
    save_with_external_data(model, tmp_path / "m.onnx", all_tensors_to_one_file=one_file)
    assert_close(Session(tmp_path / "m.onnx").run(None, feed), expected)


def test_external_data_that_cannot_be_read(tmp_path):
    path, data = tmp_path / "m.onnx", tmp_path / "m.data"
    save_with_external_data(network()[1], path, location=data.name)
    with pytest.raises(AutotuneError, match="give the model by its path"):
        Session(path.read_bytes())
    data.write_bytes(data.read_bytes()[:-9])
    with pytest.raises(AutotuneError, match="truncated"):
        Session(path)
    data.unlink()
    with pytest.raises(AutotuneError, match=r"m\.data.*does not exist"):
        Session(path)


def test_external_data_outside_the_models_folder(tmp_path):
    save_with_external_data(model := network()[1], tmp_path / "m.onnx", location="m.data")
    model.graph.initializer[0].external_data[0].value = "../m.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(AutotuneError, match="outside the model's folder"):
        Session(tmp_path / "inner/m.onnx")


def holding(tensor, place):
    """A model whose output is the one value of `tensor`."""
    net, inner = Net(), Net()
    sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.array([0])), [1])
    if place in ("attribute", "sparse attribute"):
        return net.model(net.Constant(**{"value": tensor} if place == "attribute" else {"sparse_value": sparse}))
    if place == "function":
        model, body = net.model(net.F(domain="f")), [helper.make_node("Constant", [], ["y"], value=tensor)]
        model.opset_import.add(domain="f", version=1)
        model.functions.append(helper.make_function("f", "F", [], ["y"], body, model.opset_import))
        return model
    graph = inner.graph(inner.Identity(tensor.name))
    graph.sparse_initializer.append(sparse) if "sparse" in place else graph.initializer.append(tensor)
    if "subgraph" in place:
        return net.model(net.If(True, then_branch=graph, else_branch=graph))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


@pytest.mark.parametrize(
    "place", ["initializer", "sparse", "attribute", "sparse attribute", "subgraph", "sparse in a subgraph", "function"]
)
def test_every_tensor_stays_inside_the_folder(tmp_path, monkeypatch, place):
    def session(location):
        tensor = onnx.TensorProto(name="t", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=str(location))
        tensor.external_data.add(key="conv-autotune:place", value="0 4")
        (home / "m.onnx").write_bytes(holding(tensor, place).SerializeToString())
        return Session(home / "m.onnx")

    monkeypatch.chdir(tmp_path)
    (home := tmp_path / "home").mkdir()
    np.float32(7).tofile(home / "data")
    np.float32(13).tofile(tmp_path / "data")
    (home / "link").symlink_to(tmp_path / "data")
    (home / "up").symlink_to(tmp_path)
    os.mkfifo(home / "pipe")
    assert session("data").run(None, {}) == [7]
    for location in "../data", tmp_path / "data", "link", "up/data":
        with pytest.raises(AutotuneError, match="outside the model's folder"):
            session(location)
    for location, message in ("pipe", "a pipe"), ("da\0ta", "no file's name"):
        with pytest.raises(AutotuneError, match=message):
            session(location)


def resizable_model(path, seed, **options):
    net = Net(seed=seed)
    model = net.model(net.conv(net.input(1, 32, 6, 6, declared=["n", 32, "h", "w"]), 32, 32))
    expected = oracle(model).run(None, feed := net.feed())
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, **options)
    return feed, expected


@pytest.mark.parametrize("name", ["m.onnx", "m.data"])
def test_weights_rewritten_with_the_same_size_and_time_are_refused(tmp_path, name):
    options = {"save_as_external_data": name == "m.data", "location": "m.data"}
    feed, _ = resizable_model(tmp_path / "old/m.onnx", 0, **options)
    resizable_model(tmp_path / "new/m.onnx", 1, **options)
    shutil.copystat(tmp_path / "old" / name, tmp_path / "new" / name)
    session = Session(tmp_path / "old/m.onnx")
    shutil.copy2(tmp_path / "new" / name, tmp_path / "old" / name)
    with pytest.raises(AutotuneError, match="has changed"):
        session.run(None, feed)


def test_a_touched_file_still_serves_and_a_truncated_one_is_refused(tmp_path):
    feed, expected = resizable_model(path := tmp_path / "m.onnx", 0)
    first, second = Session(path), Session(path)
    os.utime(path, (1, 1))
    assert_close(first.run(None, feed), expected)
    os.truncate(path, 1000)
    with pytest.raises(AutotuneError, match="has changed"):
        second.run(None, feed)


def test_external_data_with_no_length(tmp_path):
    net, model = network()
    expected = oracle(model).run(None, feed := net.feed())
    save_with_external_data(model, tmp_path / "m.onnx", location="m.data")
    for tensor in model.graph.initializer:
        [place] = [place for place, entry in enumerate(tensor.external_data) if entry.key == "length"]
        del tensor.external_data[place]
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert_close(Session(tmp_path / "m.onnx").run(None, feed), expected)


@pytest.mark.parametrize("shared", [[], ["m.onnx"], ["m.data"], ["m.onnx", "m.data"]])
def test_external_data_in_a_hugging_face_cache(tmp_path, shared):
    net, model = network()
    expected = oracle(model).run(None, feed := net.feed())
    save_with_external_data(model, tmp_path / "m.onnx", location="m.data")
    store, blobs = tmp_path / "hub/blobs", tmp_path / "hub/models--a--b/blobs"
    snapshot = blobs.parent / "snapshots/0123/onnx"
    for folder in store / "aa", store / "bb", blobs, snapshot:
        folder.mkdir(parents=True)
    (store / ".huggingface-shared-blobs").touch()
    for name, blob in ("m.onnx", "aa11"), ("m.data", "bb22"):
        (tmp_path / name).rename(store / blob[:2] / blob if name in shared else blobs / blob)
        if name in shared:
            (blobs / blob).symlink_to(f"../../blobs/{blob[:2]}/{blob}")
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_close(Session(snapshot / "m.onnx").run(None, feed), expected)
    if "m.data" in shared:
        (store / ".huggingface-shared-blobs").unlink()
        with pytest.raises(AutotuneError, match="outside the model's folder"):
            Session(snapshot / "m.onnx")


def test_every_truncation_is_refused():
    data = network()[1].SerializeToString()
    for size in [*range(600), *range(600, len(data), 997), *range(len(data) - 200, len(data))]:
        with pytest.raises(AutotuneError):
            load_model(data[:size])


def test_damage_gives_a_graph_or_an_error_of_ours():
    net, model = network()
    data, rng = model.SerializeToString(), random.Random(0)
    weights = [model.graph.initializer[0].raw_data, model.graph.node[-2].attribute[0].t.raw_data]
    spans = [range(start := data.index(raw), start + len(raw)) for raw in weights]
    places = [place for place in range(len(data)) if not any(place in span for span in spans)]
    lowered = 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[rng.choice(places)] = rng.choice((0, 1, 2, 0x7F, 0xFF, rng.randrange(256)))
        with contextlib.suppress(AutotuneError):
            loaded = load_model(bytes(damaged))
            lower(loaded, {port.name: net.shapes["x0"] for port in loaded.inputs})
            lowered += 1
    assert 500 < lowered < 1200  # damage to a small weight leaves a valid model


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"", "empty"), (b"<html>Not found</html>", "not an ONNX file"), (b"version https://git-lfs.github", "Git LFS")],
)
def test_file_that_is_no_model(tmp_path, contents, message):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(AutotuneError, match=message):
        Session(tmp_path / "m.onnx")


def test_one_refusal_lists_every_custom_node():
    net = Net()
    y = net.Wobble(net.input(1, 3), domain="com.example", name="custom")
    inner = helper.make_node("Relu", [y], ["z"], domain="com.example", name="nested")
    body = helper.make_graph([inner], "body", [], [helper.make_empty_tensor_value_info("z")])
    with pytest.raises(AutotuneError, match=r"custom domains.*'custom'.*'nested'"):
        Session(net.model(net.If(True, then_branch=body, else_branch=body)))


INVALID = {
    "channels": lambda net, x: net.conv(x, 5, 4),
    "groups": lambda net, x: net.Conv(x, net.weights(5, 2, 1, 1), group=2),
    "bias": lambda net, x: net.Conv(x, net.weights(4, 4, 1, 1), net.normal(3)),
    "kernel": lambda net, x: net.conv(x, 4, 4, kernel=7, pads=[0] * 4),
    "stride": lambda net, x: net.MaxPool(x, kernel_shape=[2, 2], strides=[0, 0]),
    "broadcast": lambda net, x: net.Add(x, net.normal(5)),
    "reshape": lambda net, x: net.Reshape(x, [7, -1]),
    "concat": lambda net, x: net.Concat(x, net.normal(1, 4, 5, 6), axis=1),
    "index": lambda net, x: net.Gather(x, [0, 4], axis=1),
    "negative index": lambda net, x: net.Gather(x, -5, axis=1),
    "permutation": lambda net, x: net.Transpose(x, perm=[0, 1, 1, 2]),
    "split": lambda net, x: net.Split(x, [3, 3], axis=1, outputs=2)[1],
    "product": lambda net, x: net.MatMul(x, net.normal(5, 2)),
    "blocks": lambda net, x: net.DepthToSpace(x, blocksize=3),
    "types": lambda net, x: net.Add(x, [1]),
    "attribute of another opset": lambda net, x: net.AveragePool(x, kernel_shape=[2, 2], storage_order=1),
    "attribute of another type": lambda net, x: net.Resize(x, "", [1.0, 1.0, 2.0, 2.0], antialias="no"),
    "missing operand": lambda net, x: net.Sum(x, ""),
}


@pytest.mark.parametrize("fault", INVALID)
def test_invalid_node_is_named(fault):
    net = Net()
    model = net.model(INVALID[fault](net, net.input(1, 4, 6, 6)))
    model.graph.node[-1].name = "culprit"
    with pytest.raises(AutotuneError, match="'culprit'"):
        Session(model).run(None, net.feed())
