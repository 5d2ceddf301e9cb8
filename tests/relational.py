"""Relational message passing by its definition, with a message for each edge."""

import torch


def added(terms, target, targets):
    return terms.new_zeros(targets, *terms.shape[1:]).index_add(0, target, terms)


def extreme(terms, target, targets, kind, empty):
    """Each tie gets the whole gradient."""
    fixed, index = terms.detach(), target[:, None, None].expand_as(terms)
    start = fixed.new_full((targets, *terms.shape[1:]), empty)
    best = start.scatter_reduce(0, index, fixed, f"a{kind}", include_self=False)
    return best + added((terms - fixed) * (fixed == best[target]), target, targets)


def messages(edge_index, edge_type, relation, input, mul):
    """[E, B, D], unweighted."""
    x, r = input.transpose(0, 1)[edge_index[0]], relation.transpose(0, 1)[edge_type]
    if mul != "rotate":
        return x * r if mul == "mul" else x + r
    (a, b), (c, d) = x.chunk(2, -1), r.chunk(2, -1)  # (a + bi)(c + di)
    return torch.cat([a * c - b * d, a * d + b * c], -1)


def rspmm(edge_index, edge_type, relation, input, weight, sum, mul, targets=None, empty=0):
    terms = messages(edge_index, edge_type, relation, input, mul) * weight[:, None, None]
    groups = edge_index[1], input.shape[1] if targets is None else targets
    out = added(terms, *groups) if sum == "add" else extreme(terms, *groups, sum, empty)
    return out.transpose(0, 1)


def conv(layer, input, query, boundary, edge_index, edge_type, weight=None):
    """`GeneralizedRelationalConv`, from row 0 to row 1."""
    batch, nodes, width = input.shape
    if layer.dependent:
        relation = layer.relation_linear(query).view(batch, -1, width)
    elif layer.project_relations:
        relation = layer.relation_projection(layer.relation)
    else:
        relation = layer.relation.weight.expand(batch, -1, -1)
    mul = {"distmult": "mul", "transe": "add", "rotate": "rotate"}[layer.message_func]
    weight = input.new_ones(len(edge_type)) if weight is None else weight
    edges = edge_index, edge_type, relation, input
    degree = 1 + edge_index[1].bincount(minlength=nodes).to(input.dtype)[:, None]

    def total():
        return rspmm(*edges, weight, "add", mul) + boundary

    def largest():
        return rspmm(*edges, weight, "max", mul, empty=-torch.inf).maximum(boundary)

    def least():
        return rspmm(*edges, weight, "min", mul, empty=torch.inf).minimum(boundary)

    def mean():
        return total() / degree

    def principal():
        squares = messages(*edges, mul).square() * weight[:, None, None]
        squares = added(squares, edge_index[1], nodes).transpose(0, 1)
        variance = (squares + boundary.square()) / degree - mean().square()
        statistics = torch.stack([mean(), largest(), least(), variance.clamp(min=1e-6).sqrt()], -1)
        scale = degree.log() / degree.log().mean()
        scalers = torch.cat([torch.ones_like(scale), scale, 1 / scale.clamp(min=0.01)], -1)
        return torch.einsum("bndk,ns->bndks", statistics, scalers).flatten(2)

    ways = {"sum": total, "mean": mean, "max": largest, "min": least, "pna": principal}
    out = layer.linear(torch.cat([input, ways[layer.aggregate_func]()], -1))
    out = out if layer.layer_norm is None else layer.layer_norm(out)
    return out if layer.activation is None else layer.activation(out)
