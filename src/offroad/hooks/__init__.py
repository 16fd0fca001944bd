"""Gets offroad into a program: boot, the import finder and the patch ledger. Targets are named by string."""
