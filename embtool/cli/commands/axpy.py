from typing import Annotated

from embtool.cli.declarations import Declaration, Section, set_argument, usage
from embtool.cli.flags import Committing, PickForTerms, SetArgument
from embtool.cli.output.replies import Reply, commit_reply, named_tables
from embtool.errors import BadInput
from embtool.ops.change.axpy.axpy import axpy
from embtool.tables.table import PARAMETERS
from embtool.units import counted

DECLARATION = Declaration(Section.CHANGE, watched_set=set_argument)


def command(
    path: SetArgument,
    pick: PickForTerms,
    run: Committing,
    terms: Annotated[
        list[str] | None, usage("--add ALPHA:X", "A source, or sparse rows (repeats).")
    ] = None,
    scale: Annotated[str | None, usage("--scale B", "Multiply y by this first.")] = None,
    array: Annotated[
        str, usage("--array NAME", "The array that is y: it may be a slot.")
    ] = PARAMETERS,
) -> Reply:
    """Compute y = B*y + sum(alpha*x), in one commit.

    embtool axpy ads.emb --add -0.01:grads.npz --add 0.5:delta.npy
    embtool axpy ads.emb --scale 1/3 --add 1/3:ads.emb@7 --add 1/3:ckpt@900

    Each X is a source in any layout, or a file with the arrays ids and values
    (or grads). Tables match by name, or whatever their names if each side has
    just one. --table picks tables of the set; --rename gives those of an X the
    set's names.
    """
    if not terms and scale is None:
        raise BadInput("axpy needs something to do: --add ALPHA:X or --scale B.")
    result = axpy(
        path,
        [_term(text) for text in terms or ()],
        scale=1 if scale is None else _number(scale, "--scale"),
        array=array,
        pick=pick,
        run=run,
    )

    def summary() -> str:
        details = result.details
        done = []
        if details["scale"] != 1:
            done.append(f"scaled by {details['scale']:g}")
        if terms:
            done.append(f"added {counted(details['terms'], 'term')}")
        rows, tables = counted(details["rows_changed"], "row"), named_tables(details["tables"])
        return f"{', '.join(done) or 'no change'}: {array} of {tables}, {rows}"

    return commit_reply(result, path, run.dry_run, summary)


def _term(text: str) -> tuple[float, str]:
    alpha, _, x = text.partition(":")
    if not x:
        raise BadInput(f"--add takes ALPHA:X, such as 0.5:other.emb, not {text!r}.")
    return _number(alpha, f"--add {text}"), x


def _number(text: str, where: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise BadInput(f"{where}: {text!r} is not a number like 0.5, -1e-3 or 1/3.") from None
