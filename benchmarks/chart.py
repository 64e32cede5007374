"""The benchmark's ratios as an SVG bar chart."""

LEFT, WIDTH, ROW, TOP = 190, 440, 30, 40


def chart(ratios: dict[str, tuple[float, float]]) -> str:
    """From each work's measured ratio and its target."""
    scale = WIDTH / max([1, *(value for pair in ratios.values() for value in pair)])
    height = TOP + ROW * len(ratios) + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" style="font:13px sans-serif">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-weight="600">Times as fast as the faster of Polars and DuckDB</text>',
    ]
    for row, (title, (ratio, target)) in enumerate(ratios.items()):
        y = TOP + ROW * row
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{title}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ratio * scale:.0f}" height="20" fill="#3b74c4"/>',
            f'<path d="M{LEFT + target * scale:.0f} {y - 2}v24" stroke="#d9822b" stroke-width="3"/>',
            f'<text x="{LEFT + max(ratio, target) * scale + 8:.0f}" y="{y + 15}">{ratio:.2f}</text>',
        ]
    parts.append(
        f'<text x="{LEFT}" y="{height - 10}" fill="#5b6575">Orange marks the target. The data is generated.</text>'
    )
    return "\n".join([*parts, "</svg>\n"])
