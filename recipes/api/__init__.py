"""What Python users hold: the `Recipe`, and the factories that make it."""
