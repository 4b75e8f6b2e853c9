"""The passes that every GPU tier needs, whatever its language.

`stages` cuts a function at its parallel loops. `geometry` decides how a loop's iterations are dealt out, and
`invocations` (for an entry, `workgroups`) writes the code of one invocation. `failures` turns checks into
data flow, and `fingerprints` finds copies of the same code. The result is still IR, which a tier
finishes, emits and launches in its own way.
"""
