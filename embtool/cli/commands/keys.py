from embtool.cli.declarations import Declaration, Section, source_if_set
from embtool.cli.flags import PickOneFromSource, SourceArgument
from embtool.cli.output.listings import Listing, key_file_lines
from embtool.cli.output.replies import Reply
from embtool.ops.read.keys import keys
from embtool.rows.sorting.key_lists import KeyText, in_batches

DECLARATION = Declaration(Section.READ, watched_set=source_if_set)


def command(source: SourceArgument, pick: PickOneFromSource, as_json: bool) -> Reply:
    """Print a table's keys in id order, one a line.

    embtool keys ads.emb > vocabulary.txt
    """
    found = keys(source, pick=pick)
    if as_json:
        spooled = KeyText(in_batches(found))  # So that a late error prints no half of an object.
        return Listing({"count": len(spooled), "keys": iter(spooled)}, ())
    return Listing({}, key_file_lines(found))
