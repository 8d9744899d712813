"""An environment's transitions, and the steps of the optimisers."""
