"""Finding a model's plan for a program that cannot pass one: in the folder that the environment names."""

import logging
import os
from collections.abc import Callable, Set
from pathlib import Path

from autotune.core.problem import Problem
from autotune.errors import AutotuneError
from autotune.graph.model import Model
from autotune.jit.host import Host
from autotune.plan import folder

_log = logging.getLogger(__name__)

PLANS_VARIABLE = "AUTOTUNE_PLANS"


def own_plan(model: Model, threads: int | None, problems: Callable[[], Set[Problem]] | None = None) -> Path | None:
    """The model's plan, if there is one. With `problems`, a plan that has all the model's layers counts as its own."""
    plans = os.path.expanduser(os.environ.get(PLANS_VARIABLE, ""))
    if not plans:
        return None
    machine = Host.detect().machine
    wanted = problems() if problems else None
    try:
        plan = folder.own_in(plans, machine, model.label, model.digest, threads)
        if plan is None and wanted:
            plan = folder.covering_in(plans, machine, wanted, threads)
    except AutotuneError as error:
        raise type(error)(f"{PLANS_VARIABLE}: {error}") from None
    _log.info("the plan of %r in %s is %s", model.label, plans, plan)
    return plan
