"""Faults in the training signal."""
