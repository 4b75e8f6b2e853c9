"""What the tiers that compile shaders share."""
