"""Rule banks, their fusion, and the audit of both."""
