"""AOTInductor: a `.pt2` with a library for each method, and one blob of weights for them all."""
