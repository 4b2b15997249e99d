"""From the options that a user gave to a plan with every default filled in, and from a plan to its rehearsal."""
