"""`aimdo run`. It starts a command with a `Run` in its environment, and with `site/` on PYTHONPATH.
By the sitecustomize there, each process of this Python environment then joins that run."""
