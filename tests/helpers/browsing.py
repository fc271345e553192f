"""Reads the viewer's pages in a browser."""

HIGHEST_INK = """canvas => {
    const {data, width, height} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    for (let i = 0; i < data.length; i += 4) {
        if (data[i + 3] > 100 && data[i + 2] - data[i] > 100) return {x: i / 4 % width, y: Math.floor(i / 4 / width)};
    }
}"""


def chart(page, title, section="headlines"):
    figure = page.locator(f"#{section} figure").filter(has=page.locator(f"figcaption:text-is('{title}')"))
    figure.scroll_into_view_if_needed()
    figure.locator("canvas").wait_for()
    return figure


def point_at_the_peak(figure):
    """Of the first series, which is blue."""
    peak = figure.locator("canvas").evaluate(HIGHEST_INK)
    box = figure.locator("canvas").bounding_box()
    place = (box["x"] + peak["x"], box["y"] + peak["y"] + 2)
    figure.page.mouse.move(*place)
    return place, peak["y"] / box["height"]


def cells(page, selector):
    return [row.locator("th, td").all_inner_texts() for row in page.locator(selector).all()]
