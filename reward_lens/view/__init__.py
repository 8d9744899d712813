"""A local, read-only viewer of records, rendered on the server."""
