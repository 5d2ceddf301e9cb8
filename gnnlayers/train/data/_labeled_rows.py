"""The labels and the split of a table whose rows are nodes or molecules."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnlayers.train._report import count, warn
from gnnlayers.train.data._splits import (
    NONE,
    TEST,
    TRAIN,
    Split,
    given_parts,
    parts_of,
    seeded_split,
    stratified_parts,
)
from gnnlayers.train.data._targets import (
    Objective,
    Target,
    labeled,
    read_target,
    report_classes,
    strata,
)
from gnnlayers.train.readers._tables import Table


class LabeledRows(NamedTuple):
    target: Target
    y: Tensor  # as a network should give it
    split: Split

    @property
    def width(self) -> int:
        """Of a network's output."""
        return len(self.target.classes) if self.y.dim() == 1 else self.y.size(1)


def read_labeled_rows(
    table: Table,
    keys: np.ndarray,
    noun: str,
    objective: Objective,
    seed: int,
    trained: dict[str, Any],
) -> LabeledRows:
    """`keys` identify the rows, and `trained` is a checkpoint's record or is empty."""
    if trained.get("objective", objective) != objective:
        raise ValueError(f"ckpt_path predicts {trained['objective']}, but the task has {objective}")
    given = given_parts(table) if "split" in table.roles else None
    before = Target(**trained["target"]) if any(trained.get("target", {}).values()) else None
    assigned = np.zeros(len(table), bool) if given is None else given != NONE
    target, y = read_target(table, objective, before, assigned)
    has_label, subject = labeled(y), f"{table.source.path} has"
    if not has_label.all():
        for column in table.roles["label"]:
            table.uses[column] += f"; {count(int((~has_label).sum()), 'row')} without"

    if given is not None:
        table.note_dropped(assigned & ~has_label, "row", "from the split, for lack of a label")
        table.note_dropped(~assigned & has_label, "label", "for lack of a split")
        parts = np.where(has_label, given, NONE)
    elif table.source.verbatim:
        rows = torch.from_numpy(np.flatnonzero(has_label))
        parts = parts_of(seeded_split(rows, seed, subject, f"labeled {noun}s"), len(table))
    else:
        parts, groups = np.full(len(table), NONE), strata(y, objective)[has_label]
        parts[has_label] = stratified_parts(
            keys[has_label], groups, seed, subject, f"labeled {noun}s"
        )
    split = Split(parts, keys, seed if given is None else None, noun).following(
        trained.get("split")
    )

    # A checkpoint may be scored on a table that has nothing but a test.
    for name in ["test"] if before else ["train", "test"]:
        if not len(split.rows(name)):
            raise ValueError(f"{subject} no labeled {noun}s in its {name} split")
    if shared := np.isin(keys[split.parts == TEST], keys[split.parts == TRAIN]).sum():
        warn(f"{subject} {count(int(shared), f'test {noun}')} in its train split too")
    if before is None and objective == "numbers":
        target.fit_scale(y[split.rows("train")])
    if before is None and objective == "classes":
        report_classes(target, y, split.rows("train"))
    return LabeledRows(target, target.scaled(y), split)
