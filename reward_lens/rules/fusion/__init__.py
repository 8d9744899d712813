"""Learn a symbolizer, and fuse the actors' banks."""
