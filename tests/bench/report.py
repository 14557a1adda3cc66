"""The results as a Markdown table, and as a chart."""

import html
import re
import statistics

CHARTED = "Turns a second"


def medians(results):
    return {
        measure: {who: statistics.median(values) for who, values in row.items()}
        for measure, row in results.items()
    }


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(results):
    lines = ["| Measure | Contender | Median | Range | cellkeep ÷ this |", "|---|---|--:|--:|--:|"]
    for measure, row in medians(results).items():
        for place, (who, value) in enumerate(row.items()):
            values = results[measure][who]
            spread = f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""
            ratio = ""
            if all(values) and not who.startswith("cellkeep"):
                # Within each round, since the machine's speed changes from one to the next.
                pairs = zip(results[measure]["cellkeep"], values, strict=True)
                ratio = f"{statistics.median(ours / theirs for ours, theirs in pairs):.2f}"
            lines.append(
                f"| {'' if place else measure} | {who} | {number(value)} | {spread} | {ratio} |"
            )
    return "\n".join(lines)


def _by_measure(table):
    """The lines of each measure, and of the heading."""
    return {block.split("|")[1].strip(): block for block in re.split(r"\n(?=\| \S)", table)}


def merged(old, new):
    """A measure's rows are replaced together, so each ratio still comes from one run."""
    return "\n".join((_by_measure(old) | _by_measure(new)).values())


def chart(table):
    shapes, y = [], 10
    for measure, lines in _by_measure(table).items():
        if not measure.startswith(CHARTED):
            continue
        cells = [line.split(" | ") for line in lines.splitlines()]
        row = {who: float(median.replace(",", "")) for _, who, median, *_ in cells}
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
