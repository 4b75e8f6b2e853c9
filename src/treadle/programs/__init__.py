"""`@td.program`, and the plans that show what it recorded."""
