"""Cause: what the advantage favoured."""
