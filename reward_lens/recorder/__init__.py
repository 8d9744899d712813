"""Write a run to a record. Nothing here knows a trainer."""
