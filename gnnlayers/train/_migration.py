"""Brings a checkpoint's record of format 1 to format 2."""

import copy
from typing import Any

_PLAIN_EDGES = "node", "to", "node"
_GRAPH_OBJECTIVES = {"GraphClassification": "classes", "MultilabelGraphClassification": "labels"}


def from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Its data is marked `verbatim`: cells are taken as they are, and split as they were."""
    record: dict[str, Any] = old | {"format": 2}
    if "config" in old:
        record["config"] = copy.deepcopy(old["config"])
        # It was the default, also for a loss.
        if record["config"]["checkpoint"]["mode"] == "max":
            record["config"]["checkpoint"]["mode"] = "auto"
    if "inputs" not in old:  # of a user's own data module
        return record

    config, names, inputs = old.get("config", {}), old["names"], old["inputs"]
    seed = config.get("data", {}).get("init_args", {}).get("split_seed")
    record |= {"verbatim": True, "digest": "format 1", "split": {"seed": seed}, "target": {}}
    if "entities" in names:
        return record | {"subject": "triples"}
    if "edge_attr" in inputs:
        task = config.get("model", {}).get("class_path", "").rpartition(".")[2]
        return record | {"subject": "graphs", "objective": _GRAPH_OBJECTIVES.get(task, "numbers")}

    record |= {"subject": "nodes", "objective": "classes", "inputs": _typed_graph(old)}
    sizes = old.get("network", {}).get("init_args", {})
    record["node_type"] = sizes.get("target_type") if "edges" in inputs else "node"
    if names:
        record["target"] = {"classes": names["classes"]}
        record["names"] = {"nodes": {"node": names["nodes"]}, "relations": names["relations"]}
    return record


def _typed_graph(old: dict[str, Any]) -> dict[str, Any]:
    x = old["inputs"]["x"]
    if "edges" in old["inputs"]:
        return {
            "nodes": {key: {"count": rows.size(0), "x": rows} for key, rows in x.items()},
            "edges": {key: {"index": index} for key, index in old["inputs"]["edges"].items()},
            "typed": True,
            "joined": False,
        }
    graph = old["inputs"]["graph"]
    return {
        "nodes": {"node": {"count": graph["size"], "x": x}},
        "edges": {_PLAIN_EDGES: {"index": graph["edge_index"], "relation": graph["edge_type"]}},
        "relations_a_type": graph["num_relations"],
    }
