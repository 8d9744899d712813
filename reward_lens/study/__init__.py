"""The rule study: its training arms, its signalling game, its claims and its tables."""
