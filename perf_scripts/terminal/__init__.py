"""What the terminal shows of a plan, and of its run from launch to end."""
