"""Lets a script time itself, which leaves the interpreter's own start and exit out."""

import json
import time


class Stopwatch:
    def __init__(self):
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def report(self, result):
        """Stops, and prints the times with what `result()` gives, for the harness to check."""
        times = {"seconds": time.perf_counter() - self._wall, "cpu_seconds": time.process_time() - self._cpu}
        print(json.dumps(times | {"result": result()}))
