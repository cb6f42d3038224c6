"""The cache for weights that are read a slice at a time, as a mixture's experts are."""
