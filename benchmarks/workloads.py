"""The real applications that `benchmarks.applications` times: their models, and seeded streams of requests."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont

from autotune.core.accuracy import TOLERANCE
from autotune.core.arrays import Array
from autotune.graph import zoo
from autotune.graph.sample_inputs import Feed

_Size = TypeVar("_Size")
Serve: TypeAlias = Callable[[Any], Any]  # answers one request

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SENTENCES = (
    "the harbour office opens at nine and closes when the last ferry has left. "
    "invoice 20417 lists three crates of lemons, two ladders and a spare anchor. "
    "please return this form by Friday with your name and the total amount due."
)
# These models amplify rounding: ONNX Runtime with and without its optimisations differs from itself by up to 3e-4.
_WIDE_TOLERANCE = 1e-3
_LINE_SPACING = 3  # in heights of the font
_VAD_RATE_HZ = 16000
_VAD_CHUNK = 512  # samples
_VAD_CONTEXT = 64  # samples of the chunk before
_PHONEME_IDS = range(14, 39)  # the plain letters, in piper's table


class MissingModelError(Exception):
    """Its message is the command that fetches the model."""


@dataclass(frozen=True)
class Workload:
    model: Callable[[Path], Path]  # finds or makes the file, given the working folder
    requests: Callable[[np.random.Generator, int], list[Any]]  # so many, each of another size
    count: int  # of timed requests, by default
    open: Callable[[Path, int], Serve]  # given the model and the threads
    tolerance: float = TOLERANCE


def _in_package(package: str, name: str, command: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise MissingModelError(command)
    return Path(spec.origin).parent / name


def _ocr_model(task: str, folder: Path) -> Path:
    return _in_package("rapidocr_onnxruntime", f"models/ch_PP-OCRv4_{task}_infer.onnx", 'pip install ".[applications]"')


def _vad_model(folder: Path) -> Path:
    return _in_package("silero_vad", "data/silero_vad.onnx", "pip install --no-deps silero-vad")


def _voice(folder: Path) -> Path:
    if not (folder / _VOICE).exists():
        raise MissingModelError(f"hf download rhasspy/piper-voices {_VOICE} --local-dir {folder}")
    return folder / _VOICE


def with_free_size(network: str, folder: Path) -> Path:
    """Save a built-in network with free height and width."""
    model = zoo.build(network)
    height, width = model.graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_param = "height"
    width.dim_param = "width"
    model.graph.ClearField("value_info")
    path = folder / f"{network}-free-size.onnx"
    onnx.save(model, path)
    return path


def distinct(random: np.random.Generator, sizes: Sequence[_Size], count: int) -> list[_Size]:
    if count > len(sizes):
        raise SystemExit(f"{count} requests need more than the {len(sizes)} sizes that there are: lower --requests")
    return [sizes[index] for index in random.permutation(len(sizes))[:count]]


def image_sizes(least: int, most: int, step: int = 1) -> list[tuple[int, int]]:
    sides = range(least, most + 1, step)
    return list(itertools.product(sides, sides))


def _words(random: np.random.Generator, count: int) -> str:
    return " ".join(random.choice(_SENTENCES.split(), count))


def _page(random: np.random.Generator, height: int, width: int) -> Array:
    """Lines of black text on white, as height × width × 3 bytes."""
    page = Image.new("RGB", (width, height), "white")
    font_height = int(random.integers(24, 34))
    font = ImageFont.load_default(font_height)
    for top in range(font_height, height - 2 * font_height, _LINE_SPACING * font_height):
        ImageDraw.Draw(page).text((font_height, top), _words(random, int(random.integers(2, 8))), "black", font)
    return np.array(page)


def _line(random: np.random.Generator, width: int) -> Array:
    """One line of text, as high as the recogniser takes it."""
    line = Image.new("RGB", (width, 48), "white")
    ImageDraw.Draw(line).text((4, 4), _words(random, 20), "black", ImageFont.load_default(32))
    return np.array(line)


def _ocr_feed(images: Sequence[Array]) -> Feed:
    """A batch as PP-OCR takes it: channels first, from -1 to 1."""
    return {"x": np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2) / 127.5 - 1, np.float32)}


def _detector_requests(random: np.random.Generator, count: int) -> list[Feed]:
    return [_ocr_feed([_page(random, *size)]) for size in distinct(random, image_sizes(480, 960, 32), count)]


def _recogniser_requests(random: np.random.Generator, count: int) -> list[Feed]:
    sizes = distinct(random, list(itertools.product(range(1, 7), range(320, 801))), count)
    return [_ocr_feed([_line(random, width) for _ in range(batch)]) for batch, width in sizes]


def pages(random: np.random.Generator, count: int) -> list[Array]:
    """At sizes that RapidOCR passes on to its detector as they are."""
    return [_page(random, *size) for size in distinct(random, image_sizes(736, 992, 32), count)]


def _piper_requests(random: np.random.Generator, count: int) -> list[Feed]:
    """Random phonemes, each followed by piper's padding. The scales turn its noise off, so that outputs compare."""
    feeds = []
    for length in distinct(random, range(30, 160), count):
        ids = np.zeros((1, length), np.int64)
        ids[0, ::2] = random.choice(_PHONEME_IDS, ids[0, ::2].size)
        feeds.append({"input": ids, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)})
    return feeds


def _photo_requests(random: np.random.Generator, count: int) -> list[Feed]:
    sizes = distinct(random, image_sizes(160, 448), count)
    return [{"input": random.standard_normal((1, 3, *size), np.float32)} for size in sizes]


def _vad_requests(random: np.random.Generator, count: int) -> list[Array]:
    """Chunks of a hum that swells and fades, in noise. The model takes only this one size."""
    seconds = np.arange(_VAD_CONTEXT + count * _VAD_CHUNK) / _VAD_RATE_HZ
    hum = sum(np.sin(2 * np.pi * 140 * harmonic * seconds) / harmonic for harmonic in range(1, 12))
    sound = (0.1 * hum * np.sin(2 * np.pi * seconds) ** 2 + random.normal(0, 0.01, seconds.size)).astype(np.float32)
    starts = range(0, count * _VAD_CHUNK, _VAD_CHUNK)
    return [sound[None, start : start + _VAD_CONTEXT + _VAD_CHUNK] for start in starts]


def open_model(model: Path, threads: int) -> Serve:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None)


def _open_vad(model: Path, threads: int) -> Serve:
    run = open_model(model, threads)
    feed = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(_VAD_RATE_HZ)}

    def speech_probability(chunk: Array) -> Any:
        feed["input"] = chunk
        probability, feed["state"] = run(feed)
        return probability

    return speech_probability


def _open_rapidocr(model: Path, threads: int) -> Serve:
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR(det_model_path=str(model), intra_op_num_threads=threads)

    def text(page: Array) -> str:
        lines, _ = reader(page)
        return "\n".join(words for _, words, _ in lines)

    return text


WORKLOADS = {
    "detector": Workload(functools.partial(_ocr_model, "det"), _detector_requests, 18, open_model, _WIDE_TOLERANCE),
    "recogniser": Workload(functools.partial(_ocr_model, "rec"), _recogniser_requests, 18, open_model, _WIDE_TOLERANCE),
    "piper": Workload(_voice, _piper_requests, 18, open_model, _WIDE_TOLERANCE),
    "mobilenet_v2": Workload(functools.partial(with_free_size, "mobilenet_v2"), _photo_requests, 90, open_model),
    "silero-vad": Workload(_vad_model, _vad_requests, 1800, _open_vad),
    "rapidocr": Workload(functools.partial(_ocr_model, "det"), pages, 12, _open_rapidocr),
}
