"""A layer's options and inputs, drawn from a seed."""

import random
from dataclasses import dataclass, field

import torch
import torch_geometric.nn
from torch.utils._pytree import tree_leaves

RELATIONS = 3
EDGE_TYPES = [("a", "to", "a"), ("a", "to", "b"), ("b", "to", "a")]
_REDUCERS = "sum", "add", "mean", "min", "max"


@dataclass
class Case:
    """`tensors` are the inputs by name. `x_dst` makes `x` a pair, or names a second node type."""

    name: str
    seed: int
    device: str
    width: int
    options: dict = field(default_factory=dict)
    keywords: dict = field(default_factory=dict)  # of the call
    edge_width: int | None = None
    pair: bool = False
    batch: tuple = ()
    nodes: tuple = (7, 7)
    edges: int = 20

    def layer(self, kind, lazy=False):
        """Of a class with this name's constructor, with the same values whatever the class."""
        torch.manual_seed(self.seed)
        options = dict(self.options)
        if self.name.startswith("GIN"):
            options["nn"] = torch.nn.Linear(self.width, 4) if options["nn"] else torch.nn.Identity()
        elif lazy:
            options["in_channels"] = (-1, -1) if isinstance(options["in_channels"], tuple) else -1
        layer = kind(**options)
        for name, value in layer.named_parameters():
            if name in ("bias", "l2") or name.startswith(("p_rel", "skip")):
                torch.nn.init.normal_(value)  # they start as constants, or unwritten
        return layer.to(self.device, torch.float64)

    def tensors(self, variant=0, more=0):
        """Another `variant` has other values and edges, and `more` adds nodes and edges."""
        draws = torch.Generator().manual_seed(self.seed + variant)
        sources, targets, edges = (size + more for size in (*self.nodes, self.edges))

        def ids(bound, count=edges):
            return torch.randint(bound, (count,), generator=draws)

        def values(*shape):
            return torch.randn(shape, generator=draws, dtype=torch.float64)

        found = {"x": values(*self.batch, sources, self.width)}
        if self.pair:
            found["x_dst"] = values(*self.batch, targets, self.width)
        if self.name == "HeteroLinear":
            found["type_vec"] = ids(RELATIONS, sources)
        elif self.name == "HGTConv":
            counts = {"a": sources, "b": targets}
            for start, _, end in EDGE_TYPES:
                found[f"edges_{start}{end}"] = torch.stack([ids(counts[start]), ids(counts[end])])
        elif self.name != "HeteroDictLinear":
            found["edge_index"] = torch.stack([ids(sources), ids(targets)])
        if self.name.startswith(("RG", "Fast")):
            found["edge_type"] = ids(RELATIONS)
        if self.name == "GCNConv" and self.edge_width:
            found["edge_weight"] = values(edges).exp()
            # Of several loops at one node, PyG gives a gradient to those that count for nothing.
            source, target = found["edge_index"]
            target[1:] = torch.where(source == target, (target + 1) % targets, target)[1:]
        elif self.edge_width:
            found["edge_attr"] = values(edges, self.edge_width)
        return {name: tensor.to(self.device) for name, tensor in found.items()}

    def call(self, layer, tensors):
        """The layer's results, as a list of tensors."""
        rest = dict(tensors)
        x, x_dst = rest.pop("x"), rest.pop("x_dst", None)
        if self.name == "HeteroDictLinear":
            return list(layer({"a": x, "b": x_dst}).values())
        if self.name == "HGTConv":
            graphs = {key: rest[f"edges_{key[0]}{key[2]}"] for key in EDGE_TYPES}
            return list(layer({"a": x, "b": x_dst}, graphs).values())
        first = rest.pop("type_vec" if self.name == "HeteroLinear" else "edge_index")
        return tree_leaves(layer((x, x_dst) if self.pair else x, first, **rest, **self.keywords))


def _draw_attention(case, pick):
    options, gat = case.options, case.name != "TransformerConv"
    case.edge_width = options["edge_dim"] = pick(None, 1, 3)
    options |= {"heads": pick(1, 2, 3), "concat": pick(True, True, False)}
    if pick(False, False, True):
        case.keywords["return_attention_weights"] = True
    if case.name == "RGATConv":
        multiplies = pick(False, True)
        options["attention_mode"] = (
            "multiplicative" if multiplies else "additive"
        ) + "-self-attention"
        options["attention_mechanism"] = pick("across-relation", "within-relation")
        options["dim"] = pick(1, 2) if multiplies else 1
    elif gat:
        options["add_self_loops"], options["residual"] = pick(True, False), pick(False, True)
        options["negative_slope"] = pick(0.2, 0.2, 0.0, 1.5)
        options["fill_value"] = pick("mean", "max", "add", 0.5)
        if case.name == "GATv2Conv":
            options["share_weights"] = pick(False, True)
    else:
        options |= {"beta": pick(False, True), "root_weight": pick(True, True, False)}


def draw(name, seed, device):
    """A case that PyG computes rightly: it avoids what the manual lists as a difference."""
    draws = random.Random(f"{name} {seed}")

    def pick(*choices):
        return draws.choice(choices)

    case = Case(name, draws.randrange(2**31), device, width=pick(1, 2, 4, 6, 8))
    case.edges, options = pick(1, 20, 20, 20, 70), case.options
    options |= {"in_channels": case.width, "out_channels": pick(1, 2, 4, case.width)}
    options["bias"] = pick(True, True, False)
    case.pair = name in ("HGTConv", "HeteroDictLinear") or (
        name not in ("GCNConv", "HeteroLinear") and pick(False, False, True)
    )
    case.nodes = (7, pick(5, 7, 9) if case.pair else 7)

    if name == "HeteroLinear":
        options["num_types"] = RELATIONS
    elif name == "HeteroDictLinear":
        options["types"], case.batch = ["a", "b"], pick((), (), (2,))
    elif name == "HGTConv":
        heads, _ = pick(1, 2), options.pop("bias")
        options |= {"metadata": (["a", "b"], EDGE_TYPES), "heads": heads}
        options["out_channels"] *= heads
    else:
        options["aggr"] = pick(*_REDUCERS[: 3 if name == "FastRGCNConv" else None])
        if not case.pair:  # PyG's two versions of `propagate` disagree on a pair's order then
            options["flow"] = pick("source_to_target", "source_to_target", "target_to_source")

    if name in ("GCNConv", "SAGEConv", "GINConv", "GINEConv"):
        case.batch = pick((), (), (), (1,), (2,))
    if name == "GCNConv":
        case.edge_width, options["normalize"] = pick(None, 1), pick(True, True, False)
        options["add_self_loops"] = options["normalize"] and pick(True, True, False)
        options["improved"] = pick(False, True)
    elif name == "SAGEConv":
        options |= {key: pick(False, True) for key in ("normalize", "root_weight", "project")}
    elif name.startswith("GIN"):
        del options["in_channels"], options["out_channels"], options["bias"]
        options |= {"nn": pick(True, True, False), "eps": 0.25, "train_eps": pick(False, True)}
        if name == "GINEConv":
            options["edge_dim"] = pick(None, 3) if options["nn"] else None
            case.edge_width = options["edge_dim"] or case.width
    elif "GAT" in name or name == "TransformerConv":
        options["aggr"] = pick("sum", "sum", options["aggr"])
        _draw_attention(case, pick)
    if name.startswith(("RG", "Fast")):
        options["num_relations"] = RELATIONS
        blocks = case.width % 2 == options["out_channels"] % 2 == 0
        options |= pick({}, {}, {"num_bases": 2}, {"num_blocks": 2} if blocks else {})
        if name != "RGATConv":
            options["root_weight"] = pick(True, True, False)
    if name in ("SAGEConv", "GATConv", "GATv2Conv", "TransformerConv") and pick(False, True):
        options["in_channels"] = case.width, case.width
    return case


def stock_class(name):
    return getattr(torch_geometric.nn, name)
