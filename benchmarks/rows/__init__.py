"""One module for each family of rows. Every module here is imported, so a new one needs no registration.

A row is a generator under `@row(name)` that yields a `Contest` for each line of the table. `streaming.py` is
the model. Import a peer's library inside its own function, so that its absence costs only that side.
"""
