"""What `verify` and `diff` say of the carried arrays that they did not look at."""

from embtool.units import counted


def left_out_remarks(count: int, were_asked_for: bool) -> list[str]:
    why = "whose values embtool cannot decode" if were_asked_for else "which --carried checks too"
    return [f"left out {counted(count, 'carried array')}, {why}"] if count else []
