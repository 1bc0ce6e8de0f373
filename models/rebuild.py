"""Train the shipped cost model on the archives in `measurements/`, by way of a database that can be evaluated."""

import argparse
from pathlib import Path

from autotune.cli.main import autotune
from autotune.store import Store
from models import archive
from models.shapes import NETWORKS, network_layers

_HERE = Path(__file__).parent


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    arguments.add_argument("--folder", type=Path, default=Path("build/models"), help="for the database, training.db")
    arguments.add_argument("--without", metavar="CPU", help="leave out its rows, such as znver3, to see how that fares")
    options = arguments.parse_args()
    database = options.folder / "training.db"
    database.unlink(missing_ok=True)
    with Store(database) as store:
        for name in NETWORKS:
            store.add_network(name, network_layers(name)[0])
        for kept in map(archive.load, sorted((_HERE / "measurements").glob("*.json.xz"))):
            if kept.machine.microarchitecture == options.without:
                continue
            store.add_limits(kept.machine, kept.limits)
            store.add(kept.machine, *kept.trials)
    autotune(["model", "train", "--db", str(database), "-o", str(_HERE / "cost-model.npz")])


if __name__ == "__main__":
    main()
