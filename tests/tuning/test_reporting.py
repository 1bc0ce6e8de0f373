"""What a tuning leaves behind: its last lines, its log, its row in the database, and code for the first Session."""

import onnx
import pytest
from commands import command
from small_models import chain, image

import autotune
from autotune.jit import cache
from autotune.tuning import budget


@pytest.fixture(autouse=True)
def in_a_new_home(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "home"))
    onnx.save(chain(), "my model.onnx")


def tuned():
    ended = command("tune-network 'my model.onnx' --budget 2 --threads 1")
    assert ended.status == 0, ended.err
    return ended


def test_it_ends_with_a_command_that_works_and_leaves_a_clean_log_and_warm_code(monkeypatch):
    ended = tuned()
    assert "\r" not in ended.err
    assert ended.err.startswith("tuning, ")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "object_code", lambda routine, _: pytest.fail(f"{routine.symbol} was compiled"))
        autotune.Session("my model.onnx", "my model.plan.json").run(None, {"x": image(1, 8, 12, 12)})
    assert command(ended.out.splitlines()[-1].removeprefix("Next: "), "--runs", 1).status == 0


def test_each_tuning_has_a_row_that_travels_and_can_be_pruned():
    tuned()
    database, query = autotune.Database(), "SELECT * FROM tunings"
    [row] = database.sql(query)
    assert (row["network"], row["release"], row["budget_s"]) == ("my model.onnx", autotune.__version__, 2)
    assert row["measured"] == len(database.sql("SELECT 1 FROM measurements"))
    assert row["load"] >= 0 < row["time_ms"]
    database.export("part.db", network="my model.onnx")
    for _ in range(2):
        autotune.Database("fleet.db").merge("part.db")
    assert autotune.Database("fleet.db").sql(query) == [row]
    database.prune(network="my model.onnx")
    assert database.sql(query) == []


@pytest.mark.filterwarnings("ignore:the budget ran out")
def test_a_long_list_is_cut_to_its_costliest_shapes_and_the_next_run_goes_on(monkeypatch, tmp_path):
    monkeypatch.setattr(budget, "_FEWEST_SHAPES", 3)
    (tmp_path / "list.txt").write_text("".join(f"ic8ih8oc{channels}kh1\n" for channels in range(8, 18)))
    plans = [None]
    for left_out in 7, 4:
        with pytest.warns(UserWarning, match=f"no time for the {left_out} cheapest of the 10 shapes"):
            plans.append(autotune.tune("list.txt", budget=0.1, threads=1, existing=plans[-1]))
    assert [[layer.shape.out_channels for layer in plan.layers] for plan in plans[1:]] == [
        [15, 16, 17],
        [*range(12, 18)],
    ]
    assert len(autotune.tune("list.txt", budget=0, threads=1).layers) == 10
