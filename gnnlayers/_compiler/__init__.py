"""Fuses messages that are written in plain torch. docs/architecture.md has the tour."""

from gnnlayers._compiler import rules, scatters, views
from gnnlayers._compiler.lazy import Lazy
from gnnlayers._compiler.positions import first_extremes
from gnnlayers._compiler.route import Route, note_untraced, noting
from gnnlayers._compiler.scatters import aggregate
from gnnlayers._compiler.tall import TallOps, is_tall
from gnnlayers._compiler.trace import WATCHING, Trace, why_untraceable
