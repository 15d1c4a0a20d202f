"""The files that compiling hands to linking."""

PROGRAM = "program.pte"
WEIGHTS = "weights.ptd"
DETAILS = "details.json"
