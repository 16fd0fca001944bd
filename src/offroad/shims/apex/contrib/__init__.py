"""The norms among apex's optional extensions."""
