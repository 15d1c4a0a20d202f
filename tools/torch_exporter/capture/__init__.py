"""Turns a model into a graph, weights and a signature, which serve every back end."""
