"""The page's HTML. It is built as a tree, so that a name from a file stays text."""

import base64
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 74rem; margin: 2rem auto; padding: 0 1.5rem; overflow-wrap: anywhere }
h1, h3 { margin-bottom: 0 }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5d9df }
p { margin: .3rem 0 .8rem; color: #4a5565 }
table { border-collapse: collapse; margin: 1rem 0; display: block; overflow-x: auto }
th, td { padding: .2rem 1.4rem .2rem 0; text-align: left; border-bottom: 1px solid #e6e8ec;
         overflow-wrap: break-word; max-width: 24rem }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
.figures { display: grid; gap: 1rem; align-items: start;
           grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)) }
figure { margin: 0; padding: .7rem; border: 1px solid #e6e8ec; border-radius: 6px }
figure img { width: 100% }
figure p { margin: 0; font-size: 13px }
figcaption { font-weight: 600 }
li { margin: .35rem 0 }
li a { color: inherit; text-underline-offset: 3px; text-decoration-color: #b6bcc6 }
summary { cursor: pointer; margin: .8rem 0 .3rem; font-weight: 600 }
.alert { color: #b02a1e; font-weight: 600 }
"""


class Finding(NamedTuple):
    """A sentence for the top of the page, and the id of the element that tells more."""

    text: str
    target: str
    is_alert: bool = False


class Section(NamedTuple):
    findings: Sequence[Finding]
    body: Sequence[Element]


def tag(name: str, content: str | Iterable[Element] = "", /, **attributes: str) -> Element:
    element = Element(name, {key.rstrip("_"): value for key, value in attributes.items()})
    if isinstance(content, str):
        element.text = content
    else:
        element.extend(list(content))
    return element


def document(title: str, body: Iterable[Element]) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"}),
        tag("title", title),
        tag("style", _STYLE),
    ]
    page = tag("html", [tag("head", head), tag("body", body)], lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n"


def table(header: Sequence[str], numbers: range, rows: Iterable[Sequence[object]]) -> Element:
    """Make a table in which the columns listed in `numbers` are flush right."""

    def line(kind: str, values: Sequence[object]) -> Element:
        texts = (f"{value:,}" if isinstance(value, int) else str(value or "–") for value in values)
        cells = (
            tag(kind, text, class_="number") if column in numbers else tag(kind, text)
            for column, text in enumerate(texts)
        )
        return tag("tr", cells)

    return tag("table", [line("th", header), *(line("td", row) for row in rows)])


def figure(title: str, svg: bytes | None, note: str, alert: str = "") -> Element:
    parts = [tag("figcaption", title), tag("p", note)]
    if alert:
        parts.append(tag("p", alert, class_="alert"))
    if svg:
        data = base64.b64encode(svg).decode()
        parts.append(tag("img", src=f"data:image/svg+xml;base64,{data}", alt=title))
    return tag("figure", parts)


def side_by_side(figures: Iterable[Element]) -> Element:
    return tag("div", figures, class_="figures")
