"""The sections on values: unhealthy rows, and the spread of each array."""

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from embtool.engine.group import ALONE
from embtool.ops.read.report import figures
from embtool.ops.read.report.histograms import Histogram
from embtool.ops.read.report.markup import Finding, Section, figure, side_by_side, table, tag
from embtool.ops.read.report.survey import Survey
from embtool.tables.table import PARAMETERS


def health_section(surveys: Mapping[str, Survey]) -> Section:
    findings, body = [], []
    for number, (name, survey) in enumerate(surveys.items()):
        if not survey.unhealthy_ids:
            continue
        ids = ", ".join(map(str, survey.unhealthy_ids)) + (
            " and more" if survey.has_more_ids else ""
        )
        rows = "unhealthy rows" if survey.unhealthy_ids[1:] else "an unhealthy row"
        findings.append(Finding(f"{name} has {rows}: {ids}.", f"health-{number}", is_alert=True))
        problems = (item for each in survey.health.values() for item in each.problems(ALONE, ""))
        body += [
            tag("h3", name, id=f"health-{number}"),
            tag("p", f"Ids: {ids}."),
            tag("ul", (tag("li", problem.message) for problem in problems)),
        ]
    if not findings:
        return Section([Finding("All rows are healthy.", "values")], [])
    advice = "embtool find --unhealthy lists all of them, and embtool reset mends them."
    return Section(findings, [tag("h2", "Unhealthy rows", id="health"), tag("p", advice), *body])


def values_section(surveys: Mapping[str, Survey]) -> Iterator[Element]:
    arrays = [
        (name, "row norms" if array == PARAMETERS else array, array == PARAMETERS, counts)
        for name, survey in surveys.items()
        for array, counts in survey.histograms.items()
    ]
    note = (
        "The range and the median leave out zeros, NaN and infinity. An array is drawn if a few "
        "of its values lie far from the rest, or if they span a factor of 100."
    )
    if (shown := sum(bool(survey.histograms) for survey in surveys.values())) < len(surveys):
        note += f" These are the {shown} largest tables; pick others with --table."
    yield tag("h2", "Values", id="values")
    yield tag("p", note)
    yield side_by_side(
        _histogram(f"{name}: {label}", counts, of_norms=of_norms)
        for name, label, of_norms, counts in arrays
        if counts.is_logarithmic or counts.has_outliers
    )
    header = ("table", "array", "least", "median", "most", "zeros", "NaN or infinity")
    yield table(
        header,
        range(2, 7),
        (
            (name, label, *_spread(counts), counts.zeros, counts.not_finite)
            for name, label, _, counts in arrays
        ),
    )


def _spread(counts: Histogram) -> tuple[str, str, str]:
    if counts.low > counts.high:
        return "", "", ""
    median = f"{counts.median:.3g}" if counts.varies else f"{counts.low:.4g}"
    return f"{counts.low:.4g}", median, f"{counts.high:.4g}"


def _histogram(title: str, counts: Histogram, *, of_norms: bool) -> Element:
    of, unit = ("L2 norm", "rows") if of_norms else ("value", "values")
    low, median, high = _spread(counts)
    return figure(
        title, figures.histogram(counts, of, unit), f"{low} to {high}, median about {median}."
    )
