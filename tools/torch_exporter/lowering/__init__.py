"""Graph rewrites that back ends share, between the captured graph and their own compiler.

`method_export` wraps one method of the graph in a module and exports it again. Give it the
interpreter of `rewriting` to replace the operators whose decompositions in torch differ from eager
(`edge_cases`, `resizing`). `precision` and `index_checks` extend that interpreter, and `padding`
and `state_writes` edit the graph beforehand. After decomposing, call `symbols.require_every_size`
to check that the result is valid for every size in `dims`. The other modules are helpers.

A back end that cannot fall back on PyTorch's kernels also needs `rewriting.WITHOUT_ATEN` (`loops`,
`data_dependent`, `pooling`) and the table of `decompositions`. `method_export.decomposed` applies
that table, and then removes `complex_numbers`.
"""
