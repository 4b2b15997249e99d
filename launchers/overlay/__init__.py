"""Our Python layer over a site's own torch: a folder for PYTHONPATH."""
