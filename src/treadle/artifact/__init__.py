"""The `.trdl` format: `plan.save` and `td.load`. docs/format.md describes it."""
