"""Lifts the constant tensors in branches and in the bodies of loops to inputs of the program.

torch.export leaves such a tensor inside the subgraph, where no later step can handle it.
"""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node

_Constant = tuple[Node, torch.Tensor]
# For each operator, which argument has the operands that its subgraphs take last.
_OPERANDS = {
    getattr(torch.ops.higher_order, name): position
    for name, position in {"cond": 3, "map_impl": 2, "scan": 3, "while_loop": 3}.items()
}


def lift(program: ExportedProgram) -> ExportedProgram:
    """Makes the branches' constants inputs of the program, in place, and returns the program."""
    for node, value in _hoist(program.graph_module):
        _replace(node, add_constant(program, "branch", value, node))
    program.graph_module.recompile()
    return program


def add_constant(program: ExportedProgram, prefix: str, value: torch.Tensor, like: Node) -> Node:
    """Returns the placeholder of a new constant, which has the shape and dtype of `like`."""
    specs, name = program.graph_signature.input_specs, f"{prefix}_constant_{len(program.constants)}"
    position = sum(spec.kind is not InputKind.USER_INPUT for spec in specs)
    placeholder = _placeholder(program.graph_module, position, name, like)
    argument = TensorArgument(placeholder.name)
    specs.insert(position, InputSpec(InputKind.CONSTANT_TENSOR, argument, name))
    program.constants[name] = value
    return placeholder


def _hoist(module: GraphModule) -> list[_Constant]:
    """Moves the constants of the module's branches, at any depth, into the module's own graph."""
    hoisted: list[_Constant] = []
    by_name: dict[str, Node] = {}
    for node in list(module.graph.nodes):
        if node.op == "get_attr" and torch.is_tensor(value := getattr(module, node.target)):
            if (first := by_name.setdefault(node.target, node)) is node:
                hoisted.append((node, value))
            else:  # Operands must not share memory.
                _replace(node, first)
        elif node.target in _OPERANDS:
            graphs = [x for x in node.args if isinstance(x, Node) and x.op == "get_attr"]
            branches = [
                x
                for each in graphs
                if isinstance(x := getattr(module, str(each.target)), GraphModule)
            ]
            position = _OPERANDS[node.target]
            for inner, value in [constant for each in branches for constant in _hoist(each)]:
                with module.graph.inserting_before(node):
                    outer = module.graph.create_node("call_function", torch.empty, name="constant")
                outer.meta["val"] = inner.meta["val"]
                node.update_arg(position, (*node.args[position], outer))
                hoisted.append((outer, value))
                for branch in branches:
                    _add_operand(branch, inner)
    for name in by_name:
        delattr(module, name)
    return hoisted


def _add_operand(branch: GraphModule, constant: Node) -> None:
    """Appends a placeholder for the constant. Both branches need it, even if only one reads it."""
    count = len(branch.graph.find_nodes(op="placeholder"))
    placeholder = _placeholder(branch, count, f"constant_{count}", constant)
    if constant.graph is branch.graph:
        _replace(constant, placeholder)
    branch.recompile()


def _placeholder(module: GraphModule, position: int, name: str, like: Node) -> Node:
    with module.graph.inserting_before(list(module.graph.nodes)[position]):
        placeholder: Node = module.graph.placeholder(name)
    # The value is cloned, since the operands of a branch must not share memory.
    placeholder.meta["val"] = like.meta["val"].clone()
    return placeholder


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
