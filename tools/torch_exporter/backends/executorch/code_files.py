"""The files of the code folder, which `compiling` writes and `linking` reads."""

PROGRAM = "program.pte"
WEIGHTS = "weights.ptd"
DETAILS = "details.json"
