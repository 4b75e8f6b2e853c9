"""IR to text, one emitter for each tier."""
