"""From a table's cells to features: what each column is, and how it is encoded."""
