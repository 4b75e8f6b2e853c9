"""One driver for each tier: allocate, copy, compile, launch, wait."""
