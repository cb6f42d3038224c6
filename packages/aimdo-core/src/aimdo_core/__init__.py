"""All that aimdo's plugins share. Nothing here is public: use the `aimdo` package."""

# Of every package: their builds read this line.
VERSION = "0.1.0+src"
