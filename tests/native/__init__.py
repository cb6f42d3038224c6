"""Programs in C that drive the core over the simulator, and their tests."""
