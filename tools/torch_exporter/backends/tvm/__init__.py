"""Apache TVM: a library with a Relax function for each method, and a file of weights beside it."""
