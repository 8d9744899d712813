"""Whether cause and effect add up."""
