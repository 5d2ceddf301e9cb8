"""The only Python that touches the compiled core."""
