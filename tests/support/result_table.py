"""Keeps the results of a sweep in the Markdown table that ends a page of the docs."""


def write_cells(page, heading, cells):
    """Sets these cells, by row and column, and keeps all others. `heading` starts the table."""
    introduction, start, table = page.read_text().partition(f"| {heading} |")
    header, _, *body = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in (start + table).splitlines()
    )
    rows = {name: dict(zip(header[1:], rest, strict=True)) for name, *rest in body}
    for name, row in cells.items():
        rows.setdefault(name, {}).update(row)
    columns = sorted({*header[1:], *(column for row in cells.values() for column in row)})
    lines = [[heading, *columns], ["---"] * (len(columns) + 1)]
    lines += [[f"`{x}`", *(rows[x].get(each, "") for each in columns)] for x in sorted(rows)]
    page.write_text(introduction + "".join(f"| {' | '.join(line)} |\n" for line in lines))
