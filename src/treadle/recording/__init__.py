"""Records the calls of fuse scopes and programs as graphs, and replays them."""
