"""The lists in docs/reference/operators.md come from the code. Run this file to write them again."""

import re
import textwrap

from paths import ROOT

from autotune.compiler import rules
from autotune.graph import contrib
from autotune.operators import OWN

PAGE = ROOT / "docs/reference/operators.md"
FAMILIES = {
    "Convolutions": rules.convolution,
    "Transposed convolutions": rules.transposed,
    "Products": rules.products,
    "Quantised operators": rules.quantisation,
    "Recurrent layers": rules.recurrent,
    "Sampling": rules.sampling,
    "Casts, comparisons and choices": rules.logic,
    "Pools and reductions": rules.pooling,
    "Norms": rules.normalization,
    "Arithmetic and activations": rules.arithmetic,
    "Data movement": rules.movement,
    "Resizing": rules.resizing,
}
FOLDED = {"Constant", "Identity", "Shape", "Size"}


def listed(names):
    return ", ".join(sorted(names))


def current_page():
    rows = [f"| {family} | {listed(module.RULES)} |" for family, module in FAMILIES.items()]
    paragraphs = [
        f"**Resolved while compiling:** {listed(FOLDED)}.",
        f"**Run by NumPy:** {listed(OWN - rules.RULES.keys() - FOLDED)}.",
        "**Run by `onnx.reference`**, which can be slow: every other standard operator that it implements.",
        f"**Rewritten as standard operators**, from the `{contrib.DOMAIN}` domain: {listed(contrib.EXPANSIONS)}.",
    ]
    table = "\n".join(["| Compiled | Operators |", "|---|---|", *rows])
    section = "\n\n".join([table, *(textwrap.fill(paragraph, 120) for paragraph in paragraphs)])
    return re.sub(r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)", section + "\n", PAGE.read_text("utf-8"))


def test_every_rule_is_in_a_family():
    assert {name for module in FAMILIES.values() for name in module.RULES} == set(rules.RULES)


def test_page_is_current():
    assert PAGE.read_text("utf-8") == current_page(), f"run: PYTHONPATH=tests/support python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
