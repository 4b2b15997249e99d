"""A plan as plain data: its options, its parts, and its faults."""
