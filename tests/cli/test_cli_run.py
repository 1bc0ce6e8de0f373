"""`autotune run`. Most models here average each channel, so an image's class is its strongest colour."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from commands import command
from onnx import TensorProto, helper
from paths import ROOT
from PIL import Image
from small_models import chain, error, expected, image, model_of

from autotune import Session, tune
from autotune.datasets.labels import Labels
from autotune.runtime.program import Program

COLOURS = {"red": (255, 102, 51), "green": (51, 255, 102), "blue": (102, 51, 255)}
FORMAT, RANGE = "Image.BitmapPixelFormat", "Image.NominalPixelRange"


def save_model(path, shape=("n", 3, 8, 8), *after, axes=(2, 3), element=TensorProto.FLOAT, metadata=None):
    nodes = [helper.make_node("Cast", ["x"], ["f"], to=TensorProto.FLOAT)]
    nodes.append(helper.make_node("ReduceMean", ["f"], ["m" if after else "y"], axes=axes, keepdims=0))
    model = model_of(nodes + [helper.make_node(operator, ["m"], ["y"]) for operator in after], shape)
    model.graph.input[0].type.tensor_type.elem_type = element
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)


def paint(path, colour):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (30, 19), COLOURS[colour]).save(path)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Two of the five images lie in the wrong class's folder."""
    monkeypatch.chdir(tmp_path)
    save_model("m.onnx")
    for name, colour in zip(
        ("blue/a", "blue/b c", "green/d", "red/deep/e", "red/f"), ("blue", "red", "green", "red", "green"), strict=True
    ):
        paint(f"val/{name}.png", colour)
    Path("val/labels.txt").write_text("red\ngreen\nblue\n")
    Path("val/._a.png").write_text("a resource fork")


def run(*arguments, status=0, format="json"):
    ended = command("autotune run", *arguments, "--threads", "1", "--format", format)
    assert ended.status == status, ended.err
    return ended


def column(result, name):
    return [row[name] for row in result.rows]


def softmax(values):
    return np.exp(values) / np.exp(values).sum()


def test_a_folder_in_order_with_names_and_accuracy():
    result = run("m.onnx", "val", "--top", "1", "--labels", "val/labels.txt", "--truth", "val", "--batch-size", "2")
    assert [Path(name).stem for name in column(result, "sample")] == ["a", "b c", "d", "e", "f"]
    assert column(result, "label") == ["blue", "red", "green", "red", "green"]
    assert column(result, "true_class") == [2, 2, 1, 0, 0]
    for text in "5 samples in 3 batches", "torchvision", "top-1 60.00% (3 of 5), top-5 100.00% (5 of 5)", "samples/s":
        assert text in result.err


@pytest.mark.parametrize(
    ("model", "options", "scores"),
    [
        ({}, ["--preset", "inception"], [1, -0.2, -0.6]),
        ({}, ["--mean", "0,0.2,0.1", "--std", "0.5"], [2, 0.4, 0.2]),
        ({"shape": ("n", 8, 6, 3), "axes": (1, 2)}, ["--preset", "caffe"], [-52.939, -14.779, 131.32]),
        ({"shape": (1, 3, "h", "w")}, ["--preset", "raw", "--image-size", "6x9"], [255, 102, 51]),
        ({"element": TensorProto.UINT8}, [], [255, 102, 51]),
        ({"shape": (1, 1, 8, 8)}, ["--preset", "raw"], [142]),
        ({"metadata": {FORMAT: "Bgr8"}}, ["--preset", "raw"], [51, 102, 255]),
        ({"metadata": {FORMAT: "Bgr8"}, "element": TensorProto.UINT8}, [], [51, 102, 255]),
        ({"metadata": {FORMAT: "Rgb8"}}, ["--preset", "caffe"], [131.32, -14.779, -52.939]),
        ({"metadata": {FORMAT.lower(): "BGR8", RANGE: "NominalRange_0_255"}}, [], [51, 102, 255]),
        ({"metadata": {RANGE: "Normalized_0_1"}}, [], [1, 0.4, 0.2]),
        ({"metadata": {RANGE: "Normalized_1_1"}}, [], [1, -0.2, -0.6]),
        ({"metadata": {RANGE: "Normalized_1_1"}}, ["--preset", "unit"], [1, 0.4, 0.2]),
    ],
)
def test_each_kind_of_input(model, options, scores):
    save_model("m.onnx", **model)
    run("m.onnx", "val/red/deep/e.png", *options, "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], [scores], rtol=1e-5)


@pytest.mark.parametrize("last", [(), ("Softmax",), ("LogSoftmax",)])
def test_there_is_one_softmax(last):
    save_model("m.onnx", ("n", 3, 8, 8), *last)
    result = run("m.onnx", "val/red/deep/e.png", "--preset", "inception")
    assert column(result, "probability") == pytest.approx(softmax([1, -0.2, -0.6]), rel=1e-5)


@pytest.mark.parametrize(
    ("key", "value"), [(FORMAT, "Yuv8"), (RANGE, "NominalRange_16_235"), ("Image.ColorSpaceGamma", "Linear")]
)
def test_metadata_that_cannot_be_heeded_is_refused(key, value):
    save_model("m.onnx", metadata={key: value})
    assert f"{key}={value!r}" in run("m.onnx", "val", status=2).err


def test_options_for_deep_and_transparent_images():
    Image.new("F", (8, 8), 20.0).save("deep.tif")
    Image.new("LA", (8, 8), (255, 102)).save("faint.png")
    arguments = "m.onnx", "deep.tif", "faint.png", "--preset", "raw", "-o", "out.npz"
    assert "Skipped 2" in run(*arguments, status=1).err
    run(*arguments, "--pixel-range", "0,100", "--background", "black")
    np.testing.assert_allclose(np.load("out.npz")["y"], [[51] * 3, [102] * 3], rtol=1e-5)


def probabilities(operators, x, *options):
    """Through a chain of operators, in which Gemm and MatMul multiply by the identity and Add adds nothing."""
    operands = {"Gemm": ["eye"], "MatMul": ["eye"], "Add": ["zero"]}
    constants = {"eye": np.eye(len(x), dtype=np.float32), "zero": np.zeros(len(x), np.float32)}
    names = ["x", *(f"v{place}" for place in range(1, len(operators))), "y"]
    nodes = [helper.make_node(op, [names[n], *operands.get(op, [])], [names[n + 1]]) for n, op in enumerate(operators)]
    weights = [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()]
    onnx.save(model_of(nodes, ("n", len(x)), weights), "m.onnx")
    np.save("x.npy", np.array(x))
    return column(run("m.onnx", "x.npy", *options), "probability")


@pytest.mark.parametrize("operators", [["Sigmoid"], ["Gemm", "Sigmoid", "Flatten", "Identity"]])
def test_a_sigmoid_gets_no_softmax(operators):
    assert probabilities(operators, [1.0, 0.0]) == pytest.approx([0.731059, 0.5])


@pytest.mark.parametrize("operators", [["Sigmoid", "Gemm"], ["Sigmoid", "MatMul", "Add"]])
def test_small_logits_of_a_dense_layer_get_one(operators):
    assert probabilities(operators, [1.0, 0.0]) == pytest.approx(softmax([0.731059, 0.5]), rel=1e-5)


def test_scores_that_may_be_either_are_refused_until_they_are_declared():
    assert probabilities(["Abs"], [0.75, 0.5], "--scores", "probabilities") == [0.75, 0.5]
    assert probabilities(["Abs"], [0.75, 0.5], "--scores", "logits") == pytest.approx(softmax([0.75, 0.5]), rel=1e-5)
    assert "--scores probabilities" in run("m.onnx", "x.npy", status=2).err
    assert column(run("m.onnx", "x.npy", "--summary"), "samples") == [1]
    assert column(run("m.onnx", "x.npy", "-o", "out.npz"), "probability") == [None, None]


def test_top_five_by_hand():
    onnx.save(model_of([helper.make_node("Neg", ["x"], ["y"])], ("n", 7)), "m.onnx")
    scores = np.tile(np.arange(7.0), (5, 1))
    scores[4, 3] = np.nan
    np.save("val/x.npy", scores)
    np.save("y.npy", [0, 1, 4, 5, 0])
    result = run("m.onnx", "val/x.npy", "--truth", "y.npy", "--top", "1", "--summary")
    assert (column(result, "top1_accuracy"), column(result, "top5_accuracy")) == ([0.2], [0.6])
    assert "not finite" in result.err


@pytest.mark.parametrize(("batch", "padding", "sizes"), [("n", 0, [4, 4, 1]), (4, 3, [4, 4, 4])])
def test_the_short_batch_counts_its_own_samples_and_no_compiling(batch, padding, sizes, monkeypatch):
    onnx.save(model := chain((batch, 8, 6, 6), [(8, 3)]), "m.onnx")
    x, seen, clock, real = image(9, 8, 6, 6), [], [0], Session.run
    np.save("many.npy", np.asfortranarray(x[:8], ">f8"))
    np.save("one.npy", x[8])

    def on_a_made_up_clock(session, names, feed):
        clock[0] += 1
        seen.append(len(feed["x"]))
        return real(session, names, feed)

    def compile_slowly(*arguments, **options):
        clock[0] += 100
        return Program(*arguments, **options)

    monkeypatch.setattr("autotune.session.model_code.Program", compile_slowly)
    monkeypatch.setattr(Session, "run", on_a_made_up_clock)
    monkeypatch.setattr("autotune.tools.classify.job.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    [figures] = run("m.onnx", "many.npy", "one.npy", "--batch-size", "4", "--summary", "-o", "out.npz").rows
    assert [figures[name] for name in ("samples", "padding", "infer_s", "samples_per_s")] == [9, padding, 3, 3]
    assert (seen, figures["compile_s"] + figures["load_s"]) == (sizes, 100 * len(set(sizes)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert error(np.load("out.npz")["y"], expected(model, {"x": x})) < 1e-5
    assert np.load("out.npz")["samples"].tolist()[-2:] == ["many.npy[7]", "one.npy"]


def test_outputs_of_different_shapes_are_saved_apart():
    onnx.save(model_of([helper.make_node("Neg", ["x"], ["y"])], ("n", 2, "w")), "m.onnx")
    np.save("a.npy", image(2, 3))
    np.save("b.npy", image(2, 5))
    assert column(run("m.onnx", "a.npy", "b.npy", "--batch-size", "2", "-o", "out.npz"), "output") == ["y"]
    np.testing.assert_array_equal(np.load("out.npz")["y/1"], -image(1, 2, 5))


def test_unreadable_inputs_are_named_and_skipped():
    class Marker:
        def __reduce__(self):
            return open, ("unpickled", "w")

    Path("val/red/cut.png").write_bytes(Path("val/red/f.png").read_bytes()[:50])
    np.save("val/pickle.npy", np.array([Marker()], object))
    np.save("val/pixels.npy", np.zeros((3, 8, 8), np.uint8))
    np.save("val/shape.npy", np.zeros((8, 8, 3), np.float32))
    Path("val/empty.npy").touch()
    Path("val/loop").symlink_to(".")
    os.mkfifo("val/pipe.png")
    result = run("m.onnx", "val", "--summary", status=1)
    assert (column(result, "samples"), column(result, "skipped")) == ([5], [5])
    for text in "cut.png", "pickle.npy' holds pickled", "pixels.npy' holds uint8", "shape.npy' has shape", "empty.npy":
        assert text in result.err
    assert not Path("unpickled").exists()
    assert run("m.onnx", "val/red/cut.png", status=1).rows == []


@pytest.mark.parametrize(
    "text",
    [
        "tench\ngreat white, shark\n747 jet\n\n",
        "# fish\nn01440764 tench\nn01484850 great white, shark\nn02690373 747 jet",
        'index,name\n0,tench\n2,747 jet\n1,"great white, shark"',
        "Fish\n\nName;ID;Seen\n---;---;---\ntench;0.0;yes\n747 jet;2;no\ngreat white, shark;1;no\n;;",
        '```json\n["tench", "great white, shark", "747 jet"]\n```',
        "0.0,tench\n,\n2E+00,747 jet\n1.0,great white, shark",
        "1: tench\n2: great white, shark\n3: 747 jet",
        '["tench", "great white, shark", "747 jet"]',
        '{"2": ["n3", "747 jet"], "0": ["n1", "tench"], "1": ["n2", "great white, shark"]}',
        '{"id2label": {"0": "tench", "1": "great white, shark", "2": "747 jet"}, "model_type": "resnet"}',
        '{"747 jet": 2, "tench": 0, "great white, shark": 1}',
        "{0: 'tench',\n 1: 'great white, shark',\n 2: '747 jet'}",
    ],
)
def test_each_kind_of_labels_file(text):
    Path("labels").write_text(text)
    labels = Labels("labels")
    assert labels.names == ["tench", "great white, shark", "747 jet"]
    assert labels.find("Great_White") == [1]


@pytest.mark.parametrize(
    "text",
    [
        "a.png 2\nb c.png 2\nd.png 0\nabsent.png 1\nf (1).png 1",
        "a.png,2.000e+00\nb\xa0c.png,2\nd.png,0E+00",
        "val/blue/a.png\tblue sky\r\nblue\\b c.png\tn00000003\r\nd\tRed",
        'Results\n\nid;class;size;file name\n1;2.0;7;a.png\n2;blue sky;7;"b c.png"\n3;0;7;d.png\n4;;7;f.png',
        "a.png blue sky\nb c.png blue sky\nd.png red",
        "2,a.png\n2,b c.png\n0,d.png",
        'file,note,label\na.png,"seen twice:\nf.png,as,1",2\nb c.png,,2\nd.png,,0',
    ],
)
def test_each_kind_of_truth_file(text):
    Path("truth").write_text(text, "utf-8")
    Path("labels").write_text("n00000001 red\nn00000002 green\nn00000003 blue sky")
    result = run("m.onnx", "val", "--labels", "labels", "--truth", "truth", "--top", "1")
    assert column(result, "true_class") == [2, 2, 0, None, None]
    assert "(1 of 3)" in result.err
    assert "no class: 2" in result.err


def test_folders_without_labels_are_numbered_as_imagefolder_does():
    assert column(run("m.onnx", "val", "--truth", "val", "--top", "1"), "true_class") == [0, 0, 1, 2, 2]


NUMBERED = "1,cat\n2,dog\n3,bird\n4,fish"
AS_TEXT = sorted(map(str, range(12)))


def perfect_model(count, samples):
    """Saves a model, and a sample of each class under the path that `samples` gives it."""
    onnx.save(model_of([helper.make_node("Identity", ["x"], ["y"])], ("n", count)), "m.onnx")
    for path, index in samples.items():
        Path("data", path).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path("data", path), np.eye(count)[index])


def accuracy(*options):
    [share] = column(run("m.onnx", "data", "--summary", *options), "top1_accuracy")
    return share


@pytest.mark.parametrize(
    ("labels", "truth", "meaning"),
    [
        (NUMBERED, {"1": 0, "2": 1, "3": 2, "4": 3}, None),
        (NUMBERED, {"0": 0, "1": 1, "2": 2}, None),
        (NUMBERED, {"1": 0, "2": 1, "3": 2}, "number"),
        (NUMBERED, {"1": 1, "2": 2, "3": 3}, "index"),
        (NUMBERED, {"cat": 0, "2": 1}, "number"),
        ('{"cat": 1, "dog": 2, "bird": 3, "fish": 4}', {"1": 0, "2": 1}, "number"),
        ("index,id,name\n0,1,cat\n1,2,dog\n2,3,bird\n3,4,fish", {"1": 0, "2": 1}, "number"),
        ("1 cat\n2 dog\n3 bird\n4 fish", {"1": 0, "2": 1}, "number"),
        ("0 cat\n1 dog\n2 bird\n3 fish", {"cat": 0, "1": 1, "3 fish": 3}, None),
        ("3\n2\n1\n0", {"3": 0, "2": 1}, "name"),
        ("3\n2\n1\n0", {"3": 3, "2": 2}, "index"),
        ("cat\n747\nbird\nfish", {"cat": 0, "747": 1, "2": 2}, None),
    ],
)
def test_numbers_in_a_truth_file_have_one_meaning_or_are_refused(labels, truth, meaning):
    perfect_model(4, {f"s{index}.npy": index for index in truth.values()})
    Path("labels").write_text(labels)
    Path("truth").write_text("".join(f"s{index}.npy,{label}\n" for label, index in truth.items()))
    options = ["--labels", "labels", "--truth", "truth"]
    if meaning:
        assert f"--truth-by {meaning} if" in run("m.onnx", "data", *options, status=2).err
        options += ["--truth-by", meaning]
    assert accuracy(*options) == 1


@pytest.mark.parametrize(
    ("folders", "meaning"),
    [
        (AS_TEXT, "sorted"),
        (AS_TEXT[:5], "sorted"),
        (sorted(map(str, range(1, 13))), "sorted"),
        (range(12), "index"),
        ([f"{number:02}" for number in range(12)], None),
    ],
)
def test_numbered_folders_have_one_order_or_are_refused(folders, meaning):
    perfect_model(12, {f"{folder}/a.npy": index for index, folder in enumerate(folders)})
    if meaning:
        assert f"--truth-by {meaning}" in run("m.onnx", "data", "--truth", "data", status=2).err
    assert accuracy("--truth", "data", *(["--truth-by", meaning] if meaning else [])) == 1


def test_labels_settle_the_order_of_numbered_folders():
    perfect_model(12, {f"{folder}/a.npy": index for index, folder in enumerate(AS_TEXT)})
    Path("labels").write_text("\n".join(AS_TEXT))
    assert accuracy("--truth", "data", "--labels", "labels") == 1


@pytest.mark.parametrize(
    "names",
    [
        ["1 star", "2 stars", "3 stars"],
        ["unrated", "1 star", "2 stars", "3 stars"],
        ["5 cents", "1 cent", "1 euro"],
        ["10 cents", "1 cent", "5 cents"],
        ["a", ",", ";"],
        ["class 2", "class 0", "class 1"],
    ],
)
def test_names_keep_their_numbers_and_their_order(names):
    Path("labels").write_text("\n".join(names))
    assert Labels("labels").names == names


def test_a_plan_gives_the_batch_and_image_size():
    onnx.save(chain(("n", 3, "h", "w"), [(8, 3)]), "m.onnx")
    tune("m.onnx", input_shape=(2, 3, 6, 10), threads=1, budget=0).save("plan.json")
    assert column(run("m.onnx", "val", "--plan", "plan.json"), "first_batch_shape") == ["2x8x6x10"]


def test_names_stay_text():
    paint("=1+1\x1b[2J.png", "red")
    Path("labels").write_text(json.dumps(["@SUM(1)\x1b[2J", "b", "c"]))
    arguments = "m.onnx", "=1+1\x1b[2J.png", "--labels", "labels", "--top", "1"
    [row] = csv.DictReader(run(*arguments, format="csv").out.splitlines())
    assert (row["sample"], row["label"]) == ("'=1+1\\x1b[2J.png", "'@SUM(1)\\x1b[2J")
    assert run(*arguments, format="table").out.count("\\x1b[2J") == 2


def test_accuracy_from_seeded_weights_is_flagged(monkeypatch):
    save_model("small.onnx", ("n", 8, 8, 3), axes=(1, 2))
    monkeypatch.setattr("autotune.graph.zoo.build", lambda _: onnx.load("small.onnx"))
    result = run("resnet50v15_imagenet", "val", "--truth", "val", "--summary")
    assert (column(result, "preset"), column(result, "weights")) == (["caffe"], ["seeded"])
    assert "accuracy is chance" in result.err
    assert "chance" not in run("resnet50v15_imagenet", "val").err + run("m.onnx", "val", "--truth", "val").err


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        ("m.onnx absent", "", "'absent' does not exist"),
        ("m.onnx val --batch-size 0", "", "at least 1"),
        ("fixed.onnx val --batch-size 2", "", "fixed at 1"),
        ("fixed.onnx val", "", "--image-size"),
        ("m.onnx val --image-size 9", "", "cannot be 9x9"),
        ("m.onnx val --std 0", "", "above 0"),
        ("m.onnx val --crop nan", "", "not a share"),
        ("m.onnx val -o m.onnx", "", "end its name with .npz"),
        ("m.onnx val --labels f", "a\nb\nc\nd", "4 names, but the model has 3 classes"),
        ("m.onnx val --labels f", '{"0": "a", "2": "b", "3": "c"}', "no number 1"),
        ("m.onnx val --labels f", '["a", "b"', "not valid JSON"),
        ("m.onnx val --labels f", "3 stars\n1 star\n2 stars", 'a JSON list such as ["3 stars"'),
        ("m.onnx val --labels f", "n/a,a\n1,b\n2,c", "'n/a,a' has no number"),
        ("m.onnx val --labels f", "dog,1\ncat,0\nemu,2", "lines such as '1,dog'"),
        ("m.onnx val --labels f", "id,index,name\n0,1,a\n1,0,b\n2,2,c", "different orders under 'id' and 'index'"),
        ("m.onnx val --labels f", 'id,name\n0,"a\n1,b\n2,c', "line 2: the row is not valid CSV"),
        ("m.onnx val --truth f", "file,category,label\na.png,1,2", "line 2: the columns 'category' and 'label'"),
        ("m.onnx val --truth f --truth-by number", "a.png 1", "'1' is not a class's number in the labels file"),
        ("m.onnx val --pixel-range 5,5", "", "not a low and a high value"),
        ("m.onnx val --truth f", "z.png 1", "labels none of the inputs"),
        ("m.onnx val --truth f", "a.png 3", "line 1: '3' is not a class"),
        ("m.onnx val --truth f", "a.png 1\na.png 2", "line 2: 'val/blue/a.png' already has"),
        ("m.onnx val --truth f", "a.png red", "--labels"),
        ("m.onnx val --truth f", "1\n2", "2 labels, but there are 5 samples"),
        ("m.onnx val twin --truth f", "d.png 1", "could be"),
        ("m.onnx val --truth val --labels f", "red\nblue\nblue", "names classes 1 and 2"),
    ],
)
def test_bad_usage_gets_one_message(arguments, text, cause):
    save_model("fixed.onnx", (1, 3, "h", "w"))
    paint("twin/green/d.png", "green")
    Path("f").write_text(text)
    result = run(*arguments.split(), status=2)
    assert (result.out, len(result.err.splitlines())) == ("", 1)
    assert cause in result.err


def test_help_needs_nothing_heavy():
    code = "import sys, autotune.cli.run; print([name for name in ('numpy', 'PIL', 'onnx') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"
