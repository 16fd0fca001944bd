"""Builds a program's own CUDA C++ extensions for the CPU, and runs them."""

from offroad.base import ledger


def apply(name: str, late: bool) -> None:
    if ledger.is_applied("redirect") and "redirect.extensions" not in ledger.entries:
        from offroad.jit.cuda import loaders
        from offroad.redirect import swaps

        swaps.enter("extensions", loaders.REASON, loaders.patch, late)
