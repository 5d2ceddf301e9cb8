"""What stands in for a checkpoint when a pretrained network meets a new graph."""

import argparse
from typing import Any

import torch
import yaml

from gnnlayers.train._assembly import make_network, weights_argument, without_weights
from gnnlayers.train._checkpoints import KEY
from gnnlayers.train._configs import find_config

_UNTRAINED = "predict needs --ckpt_path, or the --config of a pretrained network, such as ultra"


def pretrained_checkpoint(args: argparse.Namespace) -> dict[str, Any]:
    """The config's network and a graph without triples, to which `--triples` adds its own."""
    if args.config is None:
        raise ValueError(_UNTRAINED)
    try:
        config = yaml.safe_load(find_config(args.config).read_bytes())
        network = config["model"]["init_args"]["network"]
        arguments, name = network.setdefault("init_args", {}), weights_argument(network)
    except (AttributeError, ImportError, KeyError, TypeError, yaml.YAMLError) as error:
        raise ValueError(f"--config {args.config!r} names no model.init_args.network") from error
    if name and args.weights:
        arguments[name] = args.weights
    if not arguments.get(name):
        raise ValueError(_UNTRAINED)
    if args.triples is None:
        raise ValueError("without --ckpt_path, predict needs --triples: the known facts")

    options = config.get("data", {}).get("init_args", {}).get("triples") or {}
    nothing = torch.zeros(3, 0, dtype=torch.long)
    record = {
        "subject": "triples",
        "network": without_weights(network),
        "names": {"entities": [], "relations": []},
        "inputs": {"graph": {"edge_index": nothing[:2], "edge_type": nothing[2]}},
        "tables": {"triples": {"key": "data.triples", "options": options}},
        "target": {},
        "verbatim": False,
    }
    state = make_network(network).state_dict(prefix="network.")
    return {KEY: record, "state_dict": state}
