"""What is timed. Times are of forward and backward in float32 unless a name says otherwise."""

from benchmarks.cases import attention, batches, layers, models, relational, sampling, sparse, typed

CASES = [
    *typed.CASES,
    *sparse.CASES,
    *layers.CASES,
    *relational.CASES,
    *attention.CASES,
    *models.CASES,
    *batches.CASES,
    *sampling.CASES,
]
