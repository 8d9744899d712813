"""Search, filter and sort a record's rollouts, for the viewer and the command line."""
