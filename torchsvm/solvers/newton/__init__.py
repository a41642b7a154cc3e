"""Fixed-size models, trained to a small duality gap on the rows that matter."""
