"""What the targets mean. Solvers, models and searches ask a task, and know nothing else of them."""
