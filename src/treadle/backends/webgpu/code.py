"""What the WebGPU tier runs, as plain data, and the layout of the device's own buffers."""

LAUNCH_FAULT_WORDS = 1 << 18
"""The words in which all the launches of one submission report, and so the most that one may need."""
LASTING_FAULT = LAUNCH_FAULT_WORDS
"""Where a program with loops reports. Those words are not cleared with each submission as the others are."""
FAULT_WORDS = 2 * LAUNCH_FAULT_WORDS
"""The faults share a buffer with the scalars, which start after this many words."""
TEMPORARY_WORDS = 2 * 4096
"""Room for the slots of a full arena, and for as many numbers that pass between dispatches."""
ARGUMENT_SLOTS = 64
"""How many indirect dispatches one earlier dispatch may size."""
