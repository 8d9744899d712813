"""The six predicates, and the measurements behind them."""
