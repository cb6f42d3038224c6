"""A FLUX-size transformer, on aimdo and on other offloaders."""
