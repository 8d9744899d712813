"""The sentences of notes, by topic and by code."""
