"""The results as Markdown tables, and as a chart.

A measure named `TABLE / ROW / COLUMN` is one cell of a table of its own.
"""

import collections
import html
import re
import statistics

CHARTED = "Turns a second"
_COMPARED = "| Measure | Contender | Result | cellkeep ÷ this |\n|---|---|--:|--:|"


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _figure(values):
    median, low, high = (number(each(values)) for each in (statistics.median, min, max))
    return median if low == high else f"{median} ({low}-{high})"


def _line(*cells):
    return f"| {' | '.join(cells)} |"


def tables(results):
    """Each table's head, and under it the lines of each measure."""
    found, grids = collections.defaultdict(dict), collections.defaultdict(dict)
    for measure, row in results.items():
        if list(row) != ["cellkeep"]:
            found[_COMPARED][measure] = "\n".join(_comparison(measure, row))
            continue
        cell = measure.split(" / ") if " / " in measure else ("cellkeep alone", measure, "Result")
        grids[cell[0]].setdefault(cell[1], {})[cell[2]] = _figure(row["cellkeep"])
    for title, rows in grids.items():
        columns = list(next(iter(rows.values())))
        head = f"{_line(title, *columns)}\n|---|{'--:|' * len(columns)}"
        found[head] = {name: _line(name, *map(row.get, columns)) for name, row in rows.items()}
    return found


def _comparison(measure, row):
    for place, (who, values) in enumerate(row.items()):
        ratio = ""
        if all(values) and not who.startswith("cellkeep"):
            # Within each round, since the machine's speed changes from one to the next.
            pairs = zip(row["cellkeep"], values, strict=True)
            ratio = f"{statistics.median(ours / theirs for ours, theirs in pairs):.2f}"
        yield _line("" if place else measure, who, _figure(values), ratio)


def as_text(tables):
    return "\n\n".join("\n".join([head, *rows.values()]) for head, rows in tables.items())


def merged(text, new):
    """A measure's rows are replaced together, so each ratio still comes from one run."""
    old = {}
    for table in text.split("\n\n"):
        head, *blocks = re.split(r"\n(?=\| \S)", table)
        old[head] = {block.split("|")[1].strip(): block for block in blocks}
    return {head: old.get(head, {}) | new.get(head, {}) for head in old | new}


def chart(tables):
    shapes, y = [], 10
    for measure, lines in tables[_COMPARED].items():
        if not measure.startswith(CHARTED):
            continue
        cells = [line.split(" | ") for line in lines.splitlines()]
        row = {who: float(figure.split()[0].replace(",", "")) for _, who, figure, *_ in cells}
        shapes.append(f'<text x="10" y="{y + 16}" font-weight="bold">{html.escape(measure)}</text>')
        y += 26
        for who, value in row.items():
            width, colour = (
                400 * value / max(row.values()),
                "#0b7a66" if who == "cellkeep" else "#a9b2ba",
            )
            shapes += [
                f'<text x="270" y="{y + 12}" text-anchor="end">{html.escape(who)}</text>',
                f'<rect x="280" y="{y}" width="{width:.1f}" height="15" rx="2" fill="{colour}"/>',
                f'<text x="{286 + width:.1f}" y="{y + 12}">{number(value)}</text>',
            ]
            y += 20
        y += 8
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 {y}" font-family="sans-serif" font-size="13">'
    return "\n".join(
        [opening, f'<rect width="740" height="{y}" fill="#fff"/>', *shapes, "</svg>", ""]
    )
