"""Make a record's environment again, replay it, and load saved models."""
