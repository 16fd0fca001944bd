"""The plain reference."""

from offroad.shims.fla.ops._naive import delta_rule_chunkwise, delta_rule_recurrence

__all__ = ["delta_rule_chunkwise", "delta_rule_recurrence"]
