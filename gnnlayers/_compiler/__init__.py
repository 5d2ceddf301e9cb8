"""Fuses messages that are written in plain torch. docs/architecture.md has the tour."""

from gnnlayers._compiler import rules, scatters, views
from gnnlayers._compiler.builders import LITERALS, aten_builder
from gnnlayers._compiler.elementwise import MOST_ELEMENTS, Chain, run_chain
from gnnlayers._compiler.formula import Formula, input_of, inputs, number, substituted
from gnnlayers._compiler.lazy import Lazy
from gnnlayers._compiler.positions import first_extremes
from gnnlayers._compiler.route import Route, note_untraced, noting
from gnnlayers._compiler.scatters import aggregate
from gnnlayers._compiler.tall import TallOps, is_tall
from gnnlayers._compiler.trace import WATCHING, Trace, why_untraceable
