"""Loads the compiled core, and joins its kernels to torch. Only `core` can launch one."""

from gnnlayers._backend import modes
from gnnlayers._backend.checks import (
    INTEGERS,
    as_choice,
    as_count,
    as_factor,
    as_index,
    as_rows,
    autocast,
    check_factor,
    check_float,
    check_index,
    check_shape,
    check_tensor,
)
from gnnlayers._backend.core import MOST_ROWS
from gnnlayers._backend.edits import reshaped_result, shape_only, snapshot
from gnnlayers._backend.fallback import FallbackError, FallbackWarning, fall_back, strict, unasked
from gnnlayers._backend.fused import FusedPrimitive
from gnnlayers._backend.modules import SERVED, describe_builds, outruns_torchs_product, why_unserved
from gnnlayers._backend.primitive import ByName, Needs, Primitive, primitive, runs_direct
from gnnlayers._backend.schema import OptTensor
from gnnlayers._backend.tensors import (
    FLOATS,
    accumulator,
    are_readable,
    cast,
    dense,
    has_unusual_parameter,
    plain_index,
    unwrapped,
    wants_gradient,
    why_redefined,
    why_without_kernels,
)
