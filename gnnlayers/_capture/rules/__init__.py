"""Each op's masked form. An op without a rule may not touch a padded axis.

A rule keeps one promise: if the live rows of its arguments are those of the plain run, so are the
live rows of its results, whatever the other rows hold.
"""

from gnnlayers._capture.rules import elementwise, indexing, layers, reductions, selections, shapes
from gnnlayers._capture.rules.table import PaddedCall, lower
