"""torch.package, which compiles nothing."""


def graph_share(_details: object) -> float:
    return 0
