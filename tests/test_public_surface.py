"""What docs/api.md calls public, against the list in fixtures/public-surface.txt."""

import inspect
from dataclasses import fields
from pathlib import Path

import click

import autotune
from autotune.cli import main
from autotune.machine import Machine
from autotune.plan import PlanLayer, TunedSize
from autotune.session import NodeArg
from autotune.store import Store
from autotune.store.reader import query

LIST = Path(__file__).parent / "fixtures/public-surface.txt"
RECORDS = {
    "Plan": autotune.Plan,
    "Plan.machine": Machine,
    "Plan.layers[]": PlanLayer,
    "Plan.sizes[]": TunedSize,
    "Session.get_inputs()[]": NodeArg,
}


def call_lines(name, function):
    """What is optional has a line of its own, so that one more is an addition and anything else is a change."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    bare = [each.replace(annotation=each.empty) for each in parameters]
    yield f"{name}{inspect.Signature([each for each in bare if each.default is each.empty])}"
    for place, each in enumerate(bare, 1):
        if each.default is not each.empty:
            yield f"{name}: {each}" + f", also as argument {place}" * (each.kind != each.KEYWORD_ONLY)


def python_lines():
    for name in autotune.__all__:
        yield f"autotune.{name}"
        if inspect.isfunction(value := getattr(autotune, name)):
            yield from call_lines(name, value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name} is a {value.__base__.__name__}"
        elif inspect.isclass(value):
            if name not in RECORDS:
                yield from call_lines(name, value)
            for member, found in inspect.getmembers(value):
                if member.startswith("_") and member not in ("__enter__", "__exit__"):
                    continue
                if isinstance(found, property):
                    yield f"{name}.{member}"
                elif inspect.isroutine(found):
                    yield from call_lines(f"{name}.{member}", found)
    yield from (f"{name}.{field.name}" for name, record in RECORDS.items() for field in fields(record))


def command_lines(name, command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    words = [
        ("{}" if each.required else "[{}]").format(each.name.upper()) + "..." * (each.nargs < 0) for each in arguments
    ]
    yield " ".join([name, *words])
    for option in (each for each in command.params if isinstance(each, click.Option)):
        notes = ", repeatable" * option.multiple + ", required" * option.required
        notes += f", by default {option.default}" * (type(option.default) in (str, int, float))
        for flag in *option.opts, *option.secondary_opts:
            yield f"{name} {flag}{'' if option.is_flag else ' ' + option.type.name.split()[0].upper()}{notes}"
            yield from (f"{name} {flag} {choice}" for choice in getattr(option.type, "choices", ()))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(f"{name} {word}", subcommand)


def view_lines(database):
    Store(database).close()
    for [view] in query(database, "SELECT name FROM sqlite_master WHERE type = 'view' ORDER BY name")[1]:
        yield from (f"view {view}: {column}" for column in query(database, f"SELECT * FROM {view}")[0])


def surface(database):
    assert main.autotune.commands["tune"] is main.tune  # so its lines hold for tune-network too
    return [*python_lines(), *command_lines("autotune", main.autotune), *view_lines(database)]


def test_nothing_public_is_removed_or_changed_and_all_of_it_is_listed(tmp_path):
    listed = [line for line in LIST.read_text().splitlines() if line and not line.startswith("#")]
    found = surface(tmp_path / "tuning.db")
    gone, new = [line for line in listed if line not in found], [line for line in found if line not in listed]
    assert not gone, "\n".join(["Users rely on these, which were removed or changed. Put them back:", *gone])
    assert not new, "\n".join([f"These are public from now on. Add the lines to {LIST}:", *new])
