"""All that aimdo's plugins share. Nothing here is public: use the `aimdo` package."""

VERSION = "0.1.0+src"
