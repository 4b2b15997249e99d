"""Each test shows the upstream fault that the workaround of its name is for. When one fails, delete the workaround."""
