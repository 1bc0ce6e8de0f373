"""What AUTOTUNE_RECORD saves, and that it never harms a run."""

import errno
import os
import signal
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import refusal, rows
from small_models import chain, image, model_of

import autotune
from autotune.errors import AutotuneWarning
from autotune.graph import recording
from autotune.graph.model import load_model
from autotune.graph.recording import Recorder
from autotune.graph.sample_inputs import read_samples

NEGATE, ABSOLUTE = (model_of([onnx.helper.make_node(op, ["x"], ["y"])], [1, "n"]) for op in ("Neg", "Abs"))
MODEL = load_model(NEGATE)


@pytest.fixture(autouse=True)
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTUNE_RECORD", "rec")


def feed(length):
    return {"x": image(1, length)}


def calls(model=MODEL):
    return {size[0][1]: count for size, count in read_samples("rec", model).calls.items()}


def in_child(work):
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            work()
        finally:
            os._exit(0)
    return child


def test_nothing_is_recorded_unless_asked(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_RECORD", "")
    with autotune.Session(NEGATE) as session:
        session.run(None, feed(3))
    assert not os.listdir()


def test_each_model_has_a_private_recording():
    for model, lengths in (NEGATE, [3, 3, 5]), (ABSOLUTE, [7] * 50):
        session = autotune.InferenceSession(model.SerializeToString())
        for length in lengths:
            session.run(None, feed(length))
        del session
    assert (calls(), calls(load_model(ABSOLUTE))) == ({3: 2, 5: 1}, {7: 50})
    np.testing.assert_array_equal(read_samples("rec", MODEL).feeds[0]["x"], feed(3)["x"])
    if os.name == "posix":
        assert {stat.S_IMODE(path.stat().st_mode) for path in Path().rglob("*")} == {0o600, 0o700}
    onnx.save(NEGATE, "m.onnx")
    assert rows("autotune run m.onnx rec --top 0 --summary")[0]["samples"] == 3
    onnx.save(chain(), "other.onnx")
    assert "no recording of 'other.onnx'" in refusal("tune-network other.onnx --inputs rec")


def test_a_recording_gives_a_plan_for_its_range():
    model = chain((1, 8, "h", "w"), ((8, 1),))
    with autotune.Session(model, threads=1) as session:
        for side in [4] * 60 + [9]:
            session.run(None, {"x": image(1, 8, side, side)})
    [size] = autotune.tune(model, inputs="rec", budget=0, threads=1).sizes
    assert (size.inputs, size.ranges) == ({"x": (1, 8, 4, 4)}, {"x": ((1, 8, 4, 4), (1, 8, 9, 9))})


def test_a_recording_is_bounded_and_keeps_a_rare_large_feed(monkeypatch):
    for name, most in ("_MOST_BYTES", 64_000), ("_LARGEST_FEED_BYTES", 16_000), ("_MOST_SIZES", 50):
        monkeypatch.setattr(recording, name, most)
    recorder = Recorder.from_environment(MODEL)
    for length in [*range(1, 1000), 3000, 5000]:
        recorder.note(feed(length))
    recorder.finish()
    files = list(Path("rec").glob("*/feed-*"))
    samples = read_samples("rec", MODEL)
    assert sum(each["x"].nbytes for each in samples.feeds) <= 64_000
    assert len(files) <= 8 * 11
    assert max(each["x"].size for each in samples.feeds) == 3000
    assert len(samples.calls) <= 50 + len(files)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_threads_and_forks_count_each_call_once():
    recorder = Recorder.from_environment(MODEL)

    def serve(length):
        for _ in range(300):
            recorder.note(feed(length))

    serve(2)
    children = [in_child(lambda: (serve(3), recorder.finish())) for _ in range(2)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, [4, 4, 2]))
    for child in children:
        os.waitpid(child, 0)
    recorder.finish()
    assert calls() == {2: 600, 3: 600, 4: 600}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_kill_in_mid_write_leaves_a_whole_recording():
    recorder = Recorder.from_environment(MODEL)
    recorder.note(feed(3))

    def die_writing():
        np.savez = lambda file, *_: (file.write(b"PK"), file.flush(), os.kill(os.getpid(), signal.SIGKILL))
        recorder.note(feed(9))

    os.waitpid(in_child(die_writing), 0)
    assert len(read_samples("rec", MODEL).feeds) == 1
    recorder.note(feed(9))
    assert calls() == {3: 1, 9: 2}
    assert not list(Path("rec").glob("*/.*"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("obstacle", ["file", "link", "full disk"])
@pytest.mark.skipif(os.name != "posix", reason="makes links")
def test_a_folder_that_cannot_be_written_fails_no_run(obstacle, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    os.mkdir("elsewhere")
    if obstacle == "file":
        Path("rec").touch()
    elif obstacle == "link":
        os.mkdir("rec")
        os.symlink("../elsewhere", f"rec/{MODEL.digest}")
    else:
        monkeypatch.setattr(np, "savez", fail)
    with autotune.Session(NEGATE) as session:
        for _ in range(2):
            np.testing.assert_array_equal(session.run(None, feed(3))[0], -feed(3)["x"])
    assert caplog.text.count("has stopped") == 1
    assert not os.listdir("elsewhere")
    assert not list(Path().rglob(".draft"))


def test_a_damaged_feed_is_skipped_and_damaged_counts_are_named():
    recorder = Recorder.from_environment(MODEL)
    for length in 3, 9:
        recorder.note(feed(length))
    min(Path("rec").glob("*/feed-*")).write_bytes(b"PK")
    with pytest.warns(AutotuneWarning, match="skipped"):
        assert len(read_samples("rec", MODEL).feeds) == 1
    Path("rec", MODEL.digest, "recorded-sizes.json").write_text("{")
    with pytest.raises(autotune.AutotuneError, match="is damaged"):
        read_samples("rec", MODEL)
