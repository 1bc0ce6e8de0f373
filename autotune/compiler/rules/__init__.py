"""How each compiled ONNX operator becomes native operations.

A rule takes the builder, the parsed node and the node's inputs, and gives the node's outputs. It raises
`Unsupported` for a form that NumPy should run, and ValueError for one that is invalid. Shapes may hold free sizes:
compare them with the functions of `core.extents`. If a rule uses one as a number, lowering fixes that axis.
"""

from autotune.compiler.builder import Rule
from autotune.compiler.rules import (
    arithmetic,
    convolution,
    logic,
    movement,
    normalization,
    pooling,
    products,
    quantisation,
    recurrent,
    resizing,
    sampling,
    transposed,
)

RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **convolution.RULES,
    **logic.RULES,
    **movement.RULES,
    **normalization.RULES,
    **pooling.RULES,
    **products.RULES,
    **quantisation.RULES,
    **recurrent.RULES,
    **resizing.RULES,
    **sampling.RULES,
    **transposed.RULES,
}
