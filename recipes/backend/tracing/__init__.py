"""Two steps of a plan as one rank on the emulated GPU, for `--trace`. launchers/trace.py starts that rank."""
