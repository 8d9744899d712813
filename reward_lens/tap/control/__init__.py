"""Recording for any loop that steps Gymnasium environments and torch optimisers."""
