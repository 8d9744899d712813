"""Symbolizers, banks and the fused policy. They need NumPy alone."""
