"""Compares a tiny model of every architecture in transformers and diffusers with the plain one."""
