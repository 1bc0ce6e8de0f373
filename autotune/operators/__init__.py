"""Single ONNX nodes, evaluated with NumPy: for folding constants, and for whatever the engine does not compile."""

from autotune.operators.dispatch import OWN, is_random, is_supported, prepare
from autotune.operators.node import Operator
from autotune.operators.scopes import captured

__all__ = ["OWN", "Operator", "captured", "is_random", "is_supported", "prepare"]
