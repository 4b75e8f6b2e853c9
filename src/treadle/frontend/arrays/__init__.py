"""Arrays, vectors, matrices and structs in a kernel: building, indexing, loading, storing and iterating."""
