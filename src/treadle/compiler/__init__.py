"""From a graph to a schedule: proofs, passes over the IR, fusion and the planning of memory."""
