"""The packages that offroad stands in for, laid out as upstream lays them out.

A module's `__all__` is what it offers under the upstream name. `KERNELS` lists the functions to wrap
when the real package is present, and `OLDER_KEYWORDS` what they read from `**kwargs`. `SUPPLIED`
lists the names to add to a real module that lacks them.
Modules with a leading underscore are shared helpers.
"""
