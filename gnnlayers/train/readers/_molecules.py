"""A table's SMILES as graphs, through RDKit."""

from typing import Any, NamedTuple

import numpy as np
from torch_geometric.data import Data
from torch_geometric.utils.smiles import e_map, from_rdmol, x_map

from gnnlayers.train._report import warn
from gnnlayers.train.readers._roles import Role, Roles
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers._tables import Table

ATOM_CATEGORIES = [len(values) for values in x_map.values()]
BOND_CATEGORIES = [len(values) for values in e_map.values()]

_SMILES = Role(("smiles", "canonicalsmiles isomericsmiles smile", "mol structure"))
_ID = Role(("id", "mol molecule compound", "name"), required=False)
_MOST_REPORTED = 20


class Molecules(NamedTuple):
    parsed: np.ndarray  # a mask of the table's rows, and for each that it marks:
    graphs: list[Data]
    canonical: list[str]


def read_molecules(source: Source, roles: Roles) -> tuple[Table, Molecules]:
    """Warns of each SMILES that does not parse."""
    from rdkit import Chem, rdBase

    # Only `predict` writes a name, so an id column that is not certain is none.
    named = {"id": _ID if source.options.id or not roles else Role(required=False)}
    table = Table(source, {"smiles": _SMILES, **roles, **named}, unnamed=[] if roles else None)
    parsed, graphs, canonical, failures = np.ones(len(table), bool), [], [], []
    with rdBase.BlockLogs():
        for row, smiles in enumerate(table["smiles"].to_pylist()):
            try:
                molecule = _parse(Chem, smiles)
                graphs.append(from_rdmol(molecule))
                canonical.append(Chem.MolToSmiles(molecule))
            except ValueError as error:
                parsed[row] = False
                failures.append(f"{source.place(table.lines[row])}: {smiles[:80]!r} {error}")
    if not graphs:
        raise ValueError(f"{source.path} has no molecules{''.join(f'; {f}' for f in failures[:1])}")
    for failure in failures[:_MOST_REPORTED]:
        warn(failure)
    if rest := table.lines[~parsed][_MOST_REPORTED:].tolist():
        warn(f"{source.path}: nor do the SMILES parse on the lines {', '.join(map(str, rest))}")
    return table, Molecules(parsed, graphs, canonical)


def name_columns(table: Table) -> dict[str, Any]:
    """Those that say which molecule a row is about."""
    return {role: table[role] for role in ("id", "smiles") if role in table.roles}


def _parse(chem: Any, smiles: str) -> Any:
    settings = chem.SmilesParserParams()
    # RDKit would take what follows a space for a name, and "CC O" for ethane.
    settings.parseName, settings.sanitize, settings.removeHs = False, False, False
    molecule = chem.MolFromSmiles(smiles, settings) if smiles.isascii() else None
    if molecule is None or not molecule.GetNumAtoms():
        raise ValueError("does not parse as SMILES")
    if problems := chem.DetectChemistryProblems(molecule):
        raise ValueError(f"does not parse as a molecule: {problems[0].Message().strip()}")
    return chem.MolFromSmiles(smiles)
