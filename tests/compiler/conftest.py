from tracing import _traced_at_any_size  # noqa: F401
