"""The programs behind the build actions. `python -m torch_exporter --help` lists them.

    model code + checkpoint --capture--> graph --compile--> code --link--> artifact --validate
                                     +-> weights ----------------------^

`commands` has a module for each action. `model` loads the user's model, `capture` traces it, and
`references` runs it to make test cases. Each package in `backends` compiles the graph, with the
rewrites in `lowering`. `validation` and `debugging` compare the artifact with eager PyTorch, and
`packaging` wraps it for a service.
"""
