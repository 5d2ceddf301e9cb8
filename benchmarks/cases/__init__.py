"""What is timed. Times are of forward and backward in float32 unless a name says otherwise."""

from benchmarks.cases import (
    accelerated,
    attention,
    batches,
    layers,
    models,
    relational,
    sampling,
    scatter,
    sparse,
    typed,
)

CASES = [
    *typed.CASES,
    *sparse.CASES,
    *scatter.CASES,
    *layers.CASES,
    *accelerated.CASES,
    *relational.CASES,
    *attention.CASES,
    *models.CASES,
    *batches.CASES,
    *sampling.CASES,
]
