"""Graph rewrites that back ends share, between the captured graph and their own compiler.

`method_export` wraps one method of the graph in a module and exports it again. During that trace
the graph runs in the interpreter of `rewriting`, which replaces operators whose decompositions in
torch differ from eager (`edge_cases`, `resizing`). `precision` and `index_checks` extend the
interpreter, and `padding` edits the graph beforehand. Afterwards, `symbols` checks that the result
is valid for every size in `dims`. The other modules are helpers.
"""
