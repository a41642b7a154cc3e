"""A fitted model, its stored forms and conversions. None of it needs Lightning."""
