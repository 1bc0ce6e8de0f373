"""The two programs, and how their errors and warnings reach the user."""

import sys
import warnings
from typing import NoReturn

import click

from autotune import __version__
from autotune.cli import streams
from autotune.cli.bench import bench
from autotune.cli.compile import compile
from autotune.cli.db import db
from autotune.cli.inspect import inspect
from autotune.cli.machine import machine
from autotune.cli.model import model
from autotune.cli.plan import plan
from autotune.cli.profile import profile
from autotune.cli.report import report
from autotune.cli.run import run
from autotune.cli.study import study
from autotune.cli.sweep import sweep
from autotune.cli.tune import tune
from autotune.cli.verbose import add_verbose_option
from autotune.errors import AutotuneError, AutotuneWarning, missing_library, printable

_ERROR_STATUS = 2
_INTERRUPTED_STATUS = 130  # as a shell reports SIGINT


@click.group()
@click.version_option(__version__, prog_name="conv-autotune")
def autotune() -> None:
    """Tune convolutional networks for this CPU, run and profile them, and query what was measured.

    \b
    Examples:
      autotune tune resnet18
      autotune db sql "SELECT * FROM machines"
    """


for _command in tune, compile, run, bench, profile, inspect, plan, db, report, model, study, sweep, machine:
    autotune.add_command(_command)
add_verbose_option(autotune)


def main() -> NoReturn:
    _run(autotune, "autotune")


def tune_network() -> NoReturn:
    _run(tune, "tune-network")


def _run(command: click.Command, name: str) -> NoReturn:
    warnings.simplefilter("always", AutotuneWarning)
    warnings.showwarning = lambda message, *_, **__: _note(message)
    output = streams.guard()
    status = _status_of(command, name)
    sys.stdout.flush()
    if output is None or output.failure is None:
        sys.exit(status)
    if isinstance(output.failure, BrokenPipeError):  # the reader has seen enough, as `head` does
        sys.exit(status or 1)
    cause = output.failure.strerror
    _fail(f"standard output cannot be written ({cause}), so it is incomplete: free some space, or send it elsewhere")


def _status_of(command: click.Command, name: str) -> int:
    try:
        return command.main(prog_name=name, standalone_mode=False, help_option_names=["-h", "--help"]) or 0
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return _ERROR_STATUS
    except click.ClickException as error:
        _fail(f"{error.format_message()} See '{name} --help'.")
    except AutotuneError as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        _fail(str(missing_library(error)))
    except MemoryError:
        _fail("there is not enough memory: use a smaller batch or image")
    except (click.Abort, KeyboardInterrupt):
        message = "interrupted"
        if _stores_measurements(command):
            message += ". Whatever was measured is in the database, and the next run reuses it"
        _fail(message, _INTERRUPTED_STATUS)


def _stores_measurements(command: click.Command) -> bool:
    subcommand = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    return command is tune or subcommand in ("tune", "sweep")


def _note(message: object) -> None:
    # Where there may be a progress bar, a plain print would land at the end of its line.
    write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
    write(f"note: {printable(message)}", file=sys.stderr)


def _fail(message: str, status: int = _ERROR_STATUS) -> NoReturn:
    click.echo(f"error: {printable(message)}", err=True)
    sys.exit(status)
