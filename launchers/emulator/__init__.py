"""An emulated GPU: a preloaded library under which unmodified CUDA programs run on a machine that has none.

docs/emulator.md says what it shows, and what it cannot.
"""
