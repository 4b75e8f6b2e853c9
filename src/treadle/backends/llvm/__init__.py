"""What the tiers that compile with LLVM share: writing its IR as text, and running it through llvmlite."""
