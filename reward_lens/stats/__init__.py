"""Estimates, groups and advantages: arithmetic that knows no record."""
