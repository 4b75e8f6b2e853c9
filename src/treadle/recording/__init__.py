"""`@td.program`: a Python function, recorded once as a graph and replayed at every call."""
