"""Text in the encodings that editors and spreadsheets save."""

import subprocess
import sys

import onnx
import pytest
from paths import ROOT
from small_models import chain

from autotune import tune
from autotune.errors import AutotuneError
from autotune.files.text import read_text

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "a").write_bytes(data)
        return read_text(tmp_path / "a", "labels file")

    return read


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "cp1252"), *((mark, name) for mark in ("", "\ufeff") for name in ["utf-8", *WIDE])]
)
def test_any_encoding_and_line_end_gives_the_same_text(read, mark, encoding, end):
    assert read(f"{mark}café{end}3×3 €{end}".encode(encoding)) == "café\n3×3 €\n"


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gbk", "飞机 汽车 鸟 猫 鹿 狗"),
        ("gbk", "0,红色 1,绿色 2,蓝色"),
        ("big5", "飛機 汽車 鳥 貓"),
        ("shift_jis", "猫 犬 鳥 魚"),
        ("shift_jis", "ねこ いぬ とり"),
        ("cp949", "고양이 개 새"),
        ("cp1251", "кошка собака птица рыба"),
        ("cp1250", "kočka pes pták kůň"),
        ("cp1252", "niño perro gato"),
        ("cp1252", "chat chien chèvre élève"),
    ],
)
def test_short_lists_in_national_encodings(read, encoding, names):
    assert read(names.replace(" ", "\r\n").encode(encoding)).split("\n") == names.split()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "é",
        "lost \ufffd sign",
        pytest.param("a\n" * 200_000 + "é", id="a late accent"),
        *("ID3\nID4", "BMW\nAudi", "GIF89a\nPNG"),  # as binary formats start
        *("+/v8 a", "a+ADw-b", "~{<:Ky2;S{#,NpJ)l6HK!#~}"),  # as 7-bit encodings look
        *("# coding: latin-1\né", "# coding: utf-16\nab", "# coding: cp037\nab"),
        *("\x1b[32mMIOpenDriver\x1b[0m", "\x1b(B\x1b[mMIOpenDriver"),
    ],
)
def test_utf8_is_never_taken_for_anything_else(read, text):
    assert read(text.encode()) == text


def test_a_session_starts_without_chardet(tmp_path):
    onnx.save(chain((1, 8, 6, 6), [(8, 3)]), model := tmp_path / "model.onnx")
    tune(model, threads=1, budget=0).save(plan := tmp_path / "plan.json")
    code = (
        "from sys import *; from autotune import *; Session(*argv[1:]); Session(argv[1]); print('chardet' in modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, model, plan], cwd=ROOT, text=True) == "False\n"


def test_the_end_mark_of_dos_is_dropped(read):
    assert read(b"cat\r\ndog\r\n\x1a") == "cat\ndog\n"


@pytest.mark.parametrize("data", [b"\x08\x07\x12\x07pytorch", b"\0" * 64, b"\x89PNG\r\n\x1a\n", b"\xff\xfea"])
def test_binary_files_are_refused(read, data):
    with pytest.raises(AutotuneError, match=r"^labels file .* is not a text file"):
        read(data)
