"""Repairs to other projects, as rows for the ledger. A module here loads with its target, so it imports little."""
