"""Reading and using a report's page, as the browser tests do."""

import itertools

NARROW = {"width": 390, "height": 800}


def column(table, name):
    place = table.locator("th").all_text_contents().index(name)
    return table.locator(f"td:nth-child({place + 1})").all_text_contents()


def sort_by(table, name):
    table.get_by_role("button", name=name, exact=True).click()


def traces(plot):
    """The points of each name in the legend."""
    found = {}
    for name, x, y in plot.evaluate("p => p.data.map(({name, x, y}) => [name, x, y])"):
        found.setdefault(name, []).extend(zip(x, y, strict=True))
    return found


def ticks(plot, axis="x"):
    return plot.locator(f"g.{axis}tick").all_text_contents()


def boxes(shapes):
    return shapes.evaluate_all("all => all.map(shape => shape.getBoundingClientRect().toJSON())")


def overlapping(shapes):
    """The pairs of texts that are printed over each other."""
    placed = zip(shapes.all_text_contents(), boxes(shapes), strict=True)
    return [
        (one, other)
        for (one, a), (other, b) in itertools.combinations(placed, 2)
        if min(a["right"], b["right"]) > max(a["left"], b["left"])
        and min(a["bottom"], b["bottom"]) > max(a["top"], b["top"])
    ]


def point_at(page, shape):
    shape.evaluate("shape => shape.scrollIntoView({block: 'center'})")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    box = shape.bounding_box()
    middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(*middle)
    page.locator("#tooltip").wait_for()
    return middle


def open_trial(page, name, within=".trials"):
    page.locator(within).get_by_role("button", name=name, exact=True).click()
    return page.locator("dialog")
