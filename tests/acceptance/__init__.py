"""Tests on the bundled records. They run where torch is not installed."""

from pathlib import Path

FIXTURES = Path(__file__).parents[2] / "fixtures"
