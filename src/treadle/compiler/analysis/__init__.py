"""What the IR means: effects, index ranges and the race proof."""
