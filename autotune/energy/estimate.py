"""Energy without a meter: a fixed draw for as long as the work lasts, plus a draw for each busy core.

The watts are nominal. They rank a layer's thread counts plausibly, and say nothing exact about any machine.
"""

SOURCE = "estimated"
STATIC_WATTS = 5.0
CORE_WATTS = 5.0


def watts(busy_cores: int) -> float:
    """A core that spins while it waits for another is busy too."""
    return STATIC_WATTS + CORE_WATTS * busy_cores


def energy_mj(time_ms: float, busy_cores: int) -> float:
    return time_ms * watts(busy_cores)
