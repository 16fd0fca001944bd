"""Copies of Mamba2's file import these, and build them only with a process group."""

from offroad.shims._common import single_process_only

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]

ColumnParallelLinear = single_process_only("ColumnParallelLinear")
RowParallelLinear = single_process_only("RowParallelLinear")
