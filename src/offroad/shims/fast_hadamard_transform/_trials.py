"""How the real package's kernels are tried."""

from offroad.shims._recipes import norm
from offroad.shims._trials import Trials

TRIALS = Trials({"fast_hadamard_transform": {"hadamard_transform": norm(1, 0)}})
