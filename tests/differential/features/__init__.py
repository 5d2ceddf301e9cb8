"""What users do with a layer. A feature takes a `Trial`, and returns what is to be compared."""

from differential.features import derivatives, inputs, modules, tracers
from differential.trial import FEATURES

__all__ = ["FEATURES", "derivatives", "inputs", "modules", "tracers"]
