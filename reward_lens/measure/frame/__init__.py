"""One pass over a record's text, and the arrays that every estimator reads."""
