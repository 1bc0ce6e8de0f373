"""Routines to object code, with LLVM."""

import functools
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from autotune.jit.function import Routine
from autotune.jit.llvm_lock import sheltered
from autotune.jit.target import Target


def with_callees(routines: Iterable[Routine]) -> dict[str, Routine]:
    """Everything that must be loaded to run `routines`, by symbol."""
    found: dict[str, Routine] = {}
    pending = list(routines)
    while pending:
        routine = pending.pop()
        if routine.symbol not in found:
            found[routine.symbol] = routine
            pending.extend(routine.callees)
    return found


def object_code(routine: Routine, target: Target) -> bytes:
    return compiled(routine.write(target), target)


@sheltered
def compiled(text: str, target: Target) -> bytes:
    """The object code of a module of LLVM IR."""
    with llvm.create_context() as context, _optimised(text, target, context) as module:
        return bytes(_shared_machine(target).emit_object(module))


@sheltered
def assembly(routine: Routine, target: Target) -> str:
    """With LLVM's comments, which mark loops and spills."""
    text = routine.write(target)
    with llvm.create_context() as context, _optimised(text, target, context) as module:
        machine = target_machine(target)
        machine.set_asm_verbosity(True)
        return str(machine.emit_assembly(module))


def target_machine(target: Target) -> Any:
    _initialise()
    # A processor's name implies features, which a hypervisor or AUTOTUNE_ISA may have taken away. So on
    # x86 the name only tunes, as a function attribute. On Arm that concerns SVE alone.
    cpu, features = ("x86-64", []) if target.is_x86 else (target.cpu, ["-sve"])
    features += [f"+{feature}" for feature in target.instructions]
    if target.is_x86 and target.dot_products:  # or LLVM splits `vpdpwssd` in two, to shorten a chain that tiles hide
        features.append("+fast-dpwssd")
    # On x86, LLVM maps an object's code and its constants separately, so they can land more than 2 GB apart: only
    # full 64-bit addresses reach that far. On Arm, llvmlite's memory manager keeps each object in one piece.
    relocation, code_model = ("static", "large") if target.is_x86 else ("pic", "small")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=cpu, features=",".join(features), opt=2, reloc=relocation, codemodel=code_model
    )


_shared_machine = functools.cache(target_machine)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _optimised(text: str, target: Target, context: Any) -> Any:
    """Kernels are already unrolled and vectorised, so a full pipeline would only take longer."""
    machine = _shared_machine(target)
    module = llvm.parse_assembly(text, context)
    module.data_layout = str(machine.target_data)
    module.verify()
    with llvm.create_pipeline_tuning_options() as options, llvm.create_pass_builder(machine, options) as builder:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        passes.close()
    return module
