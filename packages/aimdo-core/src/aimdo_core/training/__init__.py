"""Lets gradients, an optimiser's state and saved activations give way, and brings them back."""
