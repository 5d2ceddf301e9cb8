"""Turns the index arguments of ops and layers into CSRs, through the cache."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import check_index, modes
from gnnlayers.graph._cache import cached, offered
from gnnlayers.graph._ptr import expand_ptr
from gnnlayers.graph._ranges import OutOfRangeError, check_inferred
from gnnlayers.graph._stray import has_stray_ids, renumbered
from gnnlayers.graph.build_csr import checked_index
from gnnlayers.graph.csr import CSR, ENDS, TARGET
from gnnlayers.graph.graph import Graph, checked_edges

Size = tuple[int | None, int | None]  # of row 0 and of row 1


def _owners(indices: list[Tensor | None]) -> list[Any] | None:
    """`edge_index[0]` is a new tensor at each use, so its entry follows what it is a view of. That
    has another shape if `edge_index` is a view too."""
    if modes.is_traced():
        return None
    owners: list[Any] = []
    for index in indices:
        base = None if index is None else index._base
        if index is None or base is None or base.numel() != 2 * index.numel():
            owners.append(index)
        else:
            owners += [base, None] if index.storage_offset() == 0 else [None, base]
    return owners


def _of_index(index: Tensor, name: str, rows: int) -> CSR:
    if (gather := offered(index)) and (csr := gather({"target": rows})):
        return csr
    return CSR.checked({"target": index.reshape(-1)}, {"target": rows}, [name], sorts=1).check()


def index_csr(
    name: str, index: Any, shape: tuple[int | None, ...], rows: int, device: torch.device
) -> CSR:
    """The elements of an index, as edges to the rows that they name."""
    check_index(name, index, shape, device)
    return cached(_of_index, [index], name, rows, device=device, owners=_owners([index]))


def _of_sample(left: Tensor | None, right: Tensor | None, *rows: int) -> CSR:
    given = zip(("left_index", "right_index"), (left, right), rows, strict=True)
    names, indices, sizes = zip(*[item for item in given if item[1] is not None], strict=True)
    by_role = (dict(zip(ENDS, values, strict=False)) for values in (indices, sizes))
    return CSR.checked(next(by_role), next(by_role), names).check()


def sampled_csr(indices: list[Tensor | None], rows: list[int], device: torch.device) -> CSR:
    """`left_index` and `right_index`, or the one that is given, as TARGET and SOURCE."""
    return cached(_of_sample, indices, *rows, device=device, owners=_owners(indices))


def stated_size(graph: Any) -> Size:
    """The numbers of sources and targets that a `Graph` or an `EdgeIndex` was given."""
    if isinstance(graph, Graph):
        (sources, targets), inferred = graph.size, graph._inferred
        return None if inferred[0] else sources, None if inferred[1] else targets
    return graph.sparse_size() if hasattr(graph, "sparse_size") else (None, None)


def _of_graph(
    name: str, graph: Graph, size: Any, device: torch.device, of: str, resize: bool
) -> CSR:
    csr = graph._csr
    if csr.indices["source"].device != device:
        raise ValueError(f"{name} must be on {device} like {of}, got a Graph on {graph.device}")
    if size == (own := (csr.sizes["source"], csr.sizes["target"])):
        return csr.for_call()
    for nodes, rows, inferred in zip(own, size, graph._inferred, strict=True):
        if rows < nodes or (rows > nodes and not inferred):
            raise OutOfRangeError(
                f"{of} has rows for {size} nodes, but {name} is a Graph of size {graph.size}"
            )
    return csr.for_call().resized(*size) if resize else csr.for_call()


def _of_edge_index(
    edge_index: Tensor, size: Size, device: torch.device, name: str, *hints: Any
) -> CSR:
    check_index(name, edge_index, (2, None), device)
    if (gather := offered(edge_index)) and (csr := gather({"target": size[1], "source": size[0]})):
        return csr
    return checked_edges(edge_index, size, None, None, *hints)


def as_csr(
    name: str,
    graph: Any,
    size: Size,
    device: torch.device,
    of: str,
    reverse: bool = False,
    sorts: int = 0,
    loops: bool = False,
) -> CSR:
    """A `Graph` or an `edge_index` among these many nodes; with `reverse`, from row 1 to row 0.

    A size of None is left to the graph. `of` names the argument that the sizes come from.
    With `sorts`, the caller is about to run a primitive, perhaps on `with_loops`, which needs the
    edges by target (1) or by source too (2). New ones are then sorted in the call that copies them,
    and the primitive waits for their check.
    """
    if size[0] is None or size[1] is None:
        own = graph.size if isinstance(graph, Graph) else stated_size(graph)
        size = own[0] if size[0] is None else size[0], own[1] if size[1] is None else size[1]
    if isinstance(graph, Tensor):
        hints = name, reverse, sorts, loops
        csr = cached(_of_edge_index, [graph], size, device, device=device, hints=hints)
        csr = csr.check() if csr.unchecked and not sorts else csr
    elif isinstance(graph, Graph):
        csr = _of_graph(name, graph, size, device, of, True)
    else:
        raise TypeError(f"{name} must be a Graph or a tensor, got {type(graph).__name__}")
    return csr.T if reverse else csr


def _of_types(edge_index: Tensor, types: Tensor, size: Size, relations: int, is_ptr: bool) -> CSR:
    edges, device = edge_index.shape[1], edge_index.device
    if is_ptr:
        types = expand_ptr("edge_type_ptr", types, relations, edges, device, of="num_relations")
    check_index("edge_type", types, (edges,), device)
    return checked_edges(edge_index, size, types, relations).check()


def _retyped(source: Tensor, target: Tensor, *rest: Any) -> CSR:
    return _of_types(torch.stack([source, target]), *rest)


def typed_csr(
    name: str,
    graph: Any,
    edge_type: Any,
    size: tuple[int, int],
    num_relations: int,
    device: torch.device,
    of: str,
    reverse: bool = False,
    *,
    edge_type_ptr: Any = None,
    resize: bool = True,
) -> CSR:
    """As `as_csr`, with at most so many relations as its third role. They come from
    `edge_type_ptr`, else from `edge_type`, else from the `Graph`. Without `resize`, a `Graph` whose
    size was inferred keeps that."""
    is_ptr = edge_type_ptr is not None
    types = edge_type_ptr if is_ptr else edge_type
    roles = *(ENDS[::-1] if reverse else ENDS), "relation"
    if types is not None:
        check_index("edge_type_ptr" if is_ptr else "edge_type", types, (None,))
    resize = resize and types is None
    own = _of_graph(name, graph, size, device, of, resize) if isinstance(graph, Graph) else None
    arguments = size, num_relations, is_ptr

    if types is None:
        if own is None or "relation" not in own.sizes:
            raise ValueError("edge_type is missing: pass it, or a Graph that has one")
        if own.sizes["relation"] > num_relations:
            raise OutOfRangeError(
                f"edge_type must lie in [0, {num_relations}), but the Graph has "
                f"num_relations={graph.num_relations}"
            )
        return own.view(roles, own.mask)
    if own is None:
        check_index(name, graph, (2, None), device)
        return cached(_of_types, [graph, types], *arguments, device=device).view(roles, None)
    tensors = [own.indices["source"], own.indices["target"], types]
    return cached(_retyped, tensors, *arguments, device=device).view(roles, own.mask)


def _by_kept_target(target: Tensor, mask: Tensor, nodes: int) -> CSR:
    return CSR.of_index(target.masked_fill(~mask, -1), nodes).prepare(TARGET)


def incoming_edges(graph: Graph) -> tuple[CSR, CSR]:
    """All of the graph's edges; and those that count, by their targets alone."""
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a Graph, got {type(graph).__name__}")
    if graph.size[0] != graph.size[1]:
        raise ValueError(f"graph must have one set of nodes, got size {graph.size}")
    if stated_size(graph)[1] is None:
        check_inferred("edge_index", graph.size[1], graph.num_edges, "give the Graph its size")
    adj = as_csr("graph", graph, graph.size, graph.device, "seeds")
    if adj.mask is None:
        return adj, adj.view(("target",), None).prepare(TARGET)
    tensors = [adj.index(TARGET), adj.mask]
    return adj, cached(_by_kept_target, tensors, graph.size[1], device=graph.device, constant=True)


def _subset(eids: Tensor, node: Tensor, mask: Tensor | None, nodes: int) -> CSR:
    eids = checked_index(eids, "eids", node.shape[0])
    picked = eids.clamp(min=0)
    dropped = eids < 0 if mask is None else (eids < 0) | ~mask.index_select(0, picked)
    index = node.index_select(0, picked).masked_fill(dropped, -1)
    return CSR.of_index(index, nodes).prepare(TARGET)


def by_target(adj: CSR, eids: Tensor | None) -> CSR:
    """With no other role, and perhaps over other ids; with `eids`, of those edges alone."""
    if adj.roles[:1] not in adj.parts and has_stray_ids(graphs := [adj.view(adj.roles, None)]):
        adj = adj.derived("renumbered", lambda: renumbered(graphs)[1][0], adj.mask)
    if eids is None:
        return adj.view(adj.roles[:1], adj.mask)
    check_index("eids", eids, (None,), device := adj.index(TARGET).device)
    return cached(_subset, [eids, adj.index(TARGET), adj.mask], adj.size(TARGET), device=device)
