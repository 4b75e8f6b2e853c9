"""What the tiers share in drawing: the code around a user's shaders, and the base of a GPU's painter."""
