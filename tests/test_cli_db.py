import json

import pytest
from click.testing import CliRunner

from autotune.cli.db import db
from autotune.errors import AutotuneError
from autotune.machine import Machine
from autotune.problem import Config, ConvShape, Problem, Trial
from autotune.store import Store


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path))


def fill(path, source="estimated"):
    problem, config = Problem((ConvShape(1, 8, 8, 8, 8),)), Config("direct", (), 1)
    with Store(path) as store:
        machine = Machine("Example CPU", "znver3", "avx2", (), 32, 512, 0, 2)
        store.add(machine, Trial(problem, config, 1, "ok", time_ms=1.5, energy_mj=3.0, energy_source=source))


def sql(*arguments):
    return CliRunner().invoke(db, ["sql", *arguments], catch_exceptions=False)


def test_each_format_from_the_default_database(tmp_path):
    fill(tmp_path / "tuning.db")
    query = "SELECT algorithm, time_ms FROM measurements"
    assert sql(query).stdout.splitlines()[-1].split() == ["direct", "1.5"]
    assert sql(query, "--format", "csv").stdout == "algorithm,time_ms\ndirect,1.5\n"
    assert json.loads(sql(query, "--format", "json").stdout) == [{"algorithm": "direct", "time_ms": 1.5}]


@pytest.mark.parametrize(
    ("columns", "source", "noted"),
    [
        ("energy_mj", "estimated", True),
        ("avg(ENERGY_MJ)", "estimated", True),
        ("energy_mj, energy_source", "estimated", False),
        ("time_ms", "estimated", False),
        ("energy_mj", "rapl", False),
    ],
)
def test_estimates_are_labelled(tmp_path, columns, source, noted):
    fill(tmp_path / "a.db", source)
    result = sql(f"SELECT {columns} FROM measurements", "--db", str(tmp_path / "a.db"), "--format", "json")
    assert len(json.loads(result.stdout)) == 1
    assert ("estimated" in result.stderr) == noted


def test_a_missing_database_is_not_created(tmp_path):
    with pytest.raises(AutotuneError, match="does not exist"):
        sql("SELECT 1")
    assert not list(tmp_path.iterdir())


def test_help_has_an_example():
    assert 'autotune db sql "SELECT' in sql("--help").stdout
