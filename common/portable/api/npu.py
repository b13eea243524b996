"""The parts of npu_bridge that are neither collectives nor Estimator."""

from __future__ import annotations

from common.portable.api.checks import check_int


def set_device_sat_mode(mode: int) -> None:
    """Only tunes the device; a CPU always overflows to Inf."""
    check_int("mode", mode, 0, 1)
