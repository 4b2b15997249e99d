"""From what was typed to a checked recipe: the parser, config files, and the verdict."""
