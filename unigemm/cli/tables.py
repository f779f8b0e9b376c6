"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_PIPED_WIDTH = 10_000  # so that each row stays on one line


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> None:
    """Prints rows as plain text, less any column that is empty throughout. `numeric` columns align right."""
    texts = [[str(cell) for cell in row] for row in rows]
    used = [at for at in range(len(titles)) if any(row[at] for row in texts)]
    table = Table(box=None, pad_edge=False)
    for at in used:
        number = titles[at] in numeric
        table.add_column(Text(titles[at]), justify="right" if number else "left", no_wrap=number, overflow="fold")
    for row in texts:
        table.add_row(*(Text(row[at]) for at in used))
    console = Console(highlight=False)
    if console.is_terminal:
        console.print(table)
    else:
        console.width = _PIPED_WIDTH
        for line in console.render_lines(table, pad=False):
            print("".join(segment.text for segment in line).rstrip())
