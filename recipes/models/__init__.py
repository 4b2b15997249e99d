"""Each architecture as plain data: its sizes, its blocks, and the work of its forward pass."""
