"""Fixed-size models, trained by SGD in memory that is flat in the rows."""
