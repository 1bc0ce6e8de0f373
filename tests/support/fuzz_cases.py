"""Each kind of input: how to make a mutated one in the working folder, and what a user does with it."""

import functools
import io
import json
import shutil
from pathlib import Path

import fuzz_bytes as mutate
import fuzz_models as models
import numpy as np
import safetensors.numpy
from commands import command
from handmade import assert_close

import autotune
from autotune.costmodel.model_file import load_cost_model
from autotune.costmodel.space import Space
from autotune.datasets.labels import Labels
from autotune.datasets.samples import InputSample
from autotune.datasets.truth_file import read_claims
from autotune.files import locations
from autotune.files.arrays import read_arrays
from autotune.graph.zoo.checkpoints import open_checkpoint
from autotune.jit.target import host_target
from autotune.runtime.thread_pool import StepTable
from autotune.tuning.shape_lists import read_shape_list

_LISTS = (
    '--reset --mb=1,2 --dir=FWD_B\nmb1ic64ih56oc64oh56kh3ph1n"res2a*3"\ng8ic8oc8ih9iw7kh3kw1sh2dh1 # x\n--batch=more\n',
    "log: ./bin/MIOpenDriver conv -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2\n -g 1 -F 1 -z same -m conv\n",
    'name,in_channels,out_channels,in_size,kernel,stride,pad (px),count\n"a, b",8,8,9x7,3,1,same,2\nc,4,8,5,1,2,0,1\n',
    "shape;batch\n1x8x9x9->8 k3x3 s2 d2 p1,0,1,0 g2;4\n",
)
_LABELS = (
    *("n01440764 tench, Tinca\nn01443537 goldfish\n", 'index,name\n0,"cat, tame"\n1,dog\n2,emu\n'),
    *('{"id2label": {"0": "cat", "1": "dog"}}', "{0: 'cat',\n 1: 'dog'}", '[["n1", "cat"], ["n2", "dog"]]'),
)
_TRUTHS = "0\n1\n", "a.jpg 0\nb (1).jpg cat\n", "id,file,label\n1,a.jpg,0\n2,b (1).jpg,1\n"
_ARRAYS = {"conv1.weight": np.ones((4, 3), np.float32), "fc.bias": np.ones(5, np.float16)}


@functools.cache
def tuned():
    """A plan, its database and the right outputs. The times differ from one campaign to the next."""
    model, feed = models.networks()[0]
    Path("model.onnx").write_bytes(model.SerializeToString())
    autotune.tune("model.onnx", threads=1, budget=0, db="none.db").save("sound.json")
    autotune.tune(written("one.csv", b"shape\n1x8x6x6->8 k3x3 p1\n"), threads=1, budget=3, db="sound.db")
    return Path("sound.json").read_text(), autotune.Session(model).run(None, feed)


def written(name, data):
    Path(name).write_bytes(data)
    return name


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def run_model(random, data, feed):
    written("weights.bin", bytes(512))
    with autotune.Session(written("mutant.onnx", data), threads=random.choice((1, 2))) as session:
        session.run(None, models.feed_for(random, session, feed))
        stages = [
            stage for program in session._server.lanes[0].workspace.programs.values() for stage, _ in program._stages
        ]
        return "ran natively" if any(isinstance(stage, StepTable) for stage in stages) else "ran"


def model_bytes(random):
    model, feed = random.choice(models.networks()[1:])
    is_text = random.random() < 0.2
    data = models.misnamed(random, model) if is_text else mutate.damaged(random, model.SerializeToString())
    return lambda: run_model(random, data, feed)


def model_structure(random):
    model, feed = random.choice(models.networks())
    data = models.mutated(random, model).SerializeToString()
    return lambda: run_model(random, data, feed)


def operator(random):
    model, feed = models.with_constants(random, *random.choice(random.choice(models.operators())))
    data = models.mutated(random, model).SerializeToString()
    return lambda: run_model(random, data, feed)


def _change_choice(random, plan):
    layer, values = random.choice(plan["layers"]), Space.load(host_target(), 1).values
    if random.random() < 0.5:
        layer.update(algorithm=random.choice(sorted(values)), params={}, group=None)
    for knob, listed in values[layer["algorithm"]].items():
        if random.random() < 0.4:
            odd = f"{random.randint(1, 8)}x{random.randint(1, 4)}" if "x" in str(listed[0]) else mutate.integer(random)
            layer["params"][knob] = random.choice((*listed, odd))
    layer.update(threads=random.choice((1, 1, 2, 3, 1024)), pinned=random.random() < 0.3)
    if random.random() < 0.3:
        start = random.randrange(len(plan["layers"]))
        for other in plan["layers"][start : start + random.randint(1, 4)]:
            other.update({key: layer[key] for key in ("algorithm", "params", "threads", "pinned")}, group=7)


def _plan_file(random):
    if random.random() < 0.6:
        return written("mutant.json", mutate.json_file(random, tuned()[0]))
    _change_choice(random, document := json.loads(tuned()[0]))
    return written("mutant.json", json.dumps(document).encode())


def plan(random):
    path, (model, feed) = _plan_file(random), models.networks()[0]

    def use():
        with autotune.Session(model, autotune.Plan.load(path)) as session:
            assert_close(session.run(None, feed), tuned()[1])
        return "ran natively"

    return use


def plan_command(random):
    path, layer, form = _plan_file(random), random.randint(1, 5), random.choice(("table", "csv", "json"))
    pin = f"pin {path} {layer} --db sound.db -o pinned.json {random.choice(('', '--algorithm gemm', '--threads 1'))}"
    line = random.choice((f"show {path}", f"explain {path} {layer} --db sound.db", f"diff sound.json {path}", pin))

    def use():
        ended = command(f"autotune plan {line} --format {form}")
        if ended.status == 2:
            raise autotune.AutotuneError(ended.err)
        assert ended.status == 0, ended.err
        ended.out.encode()  # as a terminal would have to

    return use


def weights(random):
    if random.random() < 0.5:
        path = written("weights", mutate.npz_file(random, saved(np.savez, **_ARRAYS)))
    else:
        path = written("weights", mutate.safetensors_file(random, safetensors.numpy.save(_ARRAYS, {"format": "pt"})))

    def use():
        with open_checkpoint(path) as checkpoint:
            assert all(checkpoint.read(name).dtype == np.float32 for name in checkpoint.names)

    return (lambda: autotune.Session("resnet18", weights=path)) if random.random() < 0.2 else use


def inputs(random):
    one, several = saved(np.save, np.ones((2, 3))), saved(np.savez, **_ARRAYS)
    path = written(
        "inputs", mutate.npy_file(random, one) if random.random() < 0.5 else mutate.npz_file(random, several)
    )
    return lambda: read_arrays(path, "inputs file")


def shape_list(random):
    written("more", b"ic4oc4ih5kh3\n")
    path = written("list.txt", mutate.text_file(random, random.choice(_LISTS)))
    return (lambda: _predict(path)) if random.random() < 0.1 else lambda: read_shape_list(path)


def _predict(model="one.csv", **options):
    return autotune.tune(model, threads=1, budget=0, db="none.db", **options)


def search_space(random):
    text = random.choice(sorted(locations.shipped("search_spaces").glob("*.toml"))).read_text()
    path = written("space.toml", mutate.text_file(random, "".join(x for x in text.splitlines(True) if x[0] != "#")))
    return (
        (lambda: _predict(space=path)) if random.random() < 0.3 else lambda: Space.load(host_target(), 1, None, [path])
    )


def cost_model(random):
    def change(random, data):
        if (array := np.load(io.BytesIO(data))).dtype != np.uint8 or random.random() < 0.2:
            return mutate.npy_file(random, data)
        return saved(np.save, np.frombuffer(mutate.json_file(random, array.tobytes().decode()), np.uint8))

    data = (locations.shipped("models") / "cost-model.npz").read_bytes()
    path = written("cost.npz", mutate.npz_file(random, data, change))
    return (lambda: _predict(cost_model=path)) if random.random() < 0.3 else lambda: load_cost_model(path)


def database(random):
    for old in [*Path().glob("mutant.db*"), *Path().glob("merged.db*")]:
        old.unlink()
    mutate.change_database(random, Path(shutil.copy("sound.db", "mutant.db")))

    def use():
        (merged := autotune.Database("merged.db")).merge("mutant.db")
        return merged.machines(), merged.networks(), merged.sql("SELECT * FROM measurements")

    return use


def labels(random):
    path = written("labels.txt", mutate.text_file(random, random.choice(_LABELS)))
    return lambda: Labels(path).find("cat")


def truth(random):
    if random.random() < 0.25:
        path = written("truth.npy", mutate.npy_file(random, saved(np.save, np.arange(2))))
    else:
        path = written("truth.txt", mutate.text_file(random, random.choice(_TRUTHS)))
    return lambda: read_claims(path, [InputSample("a.jpg", "."), InputSample("b (1).jpg", ".")])


# Each kind, with its share of a campaign.
SHARES = {model_bytes: 3, model_structure: 6, operator: 10, plan: 2, plan_command: 2, weights: 1, inputs: 1}
SHARES |= {shape_list: 2, search_space: 1, cost_model: 1, database: 1, labels: 1, truth: 1}
