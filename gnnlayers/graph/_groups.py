"""What the host knows of a `batch` vector, so that nobody has to read it back from a GPU."""

from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary


class Groups(NamedTuple):
    size: int  # the number of graphs, the empty ones included
    largest: int  # `int(index.max())`, or -1 if there is no node


_known = WeakIdKeyDictionary()


def note_groups(index: Tensor, groups: Groups) -> None:
    """Holds for as long as this very tensor is not edited. It may not be an inference tensor."""
    _known[index] = index._version, groups


def groups_of(index: Tensor) -> Groups | None:
    """What was noted of it. Unlike the cache, this answers under a dispatch mode too."""
    if is_dynamo_compiling():
        return None
    version, groups = _known.get(index, (None, None))
    return groups if groups is not None and version == index._version else None
