import contextlib
import shlex
import tempfile
from typing import Annotated

from embtool.cli.app import Invocation
from embtool.cli.declarations import Declaration, Section, usage
from embtool.cli.main import parse
from embtool.cli.output.replies import Reply
from embtool.errors import SystemFailure
from embtool.ops.demo import STORY, prepare_demo

DECLARATION = Declaration(Section.OTHER)


def command(
    as_json: bool,
    directory: Annotated[
        str | None, usage("[DIR]", "A new directory that keeps the files.")
    ] = None,
) -> Reply:
    """Run the whole job on a small recommender, command by command.

    embtool demo
    """
    with tempfile.TemporaryDirectory(prefix="embtool-demo-") as scratch:
        folder = directory or scratch
        commands = prepare_demo(folder)
        with contextlib.chdir(folder):
            for purpose, lines in STORY.items():
                if not as_json:
                    print(f"# {purpose}")
                for line in lines:
                    _run(line.split(), quietly=as_json)
    data = {"directory": directory, "commands": [_typed(arguments) for arguments in commands]}
    ending = (
        f"The files are in {directory}." if directory else "To keep the files: embtool demo DIR"
    )
    return Reply(data, [f"Done. {ending}"])


def _typed(arguments: list[str]) -> str:
    return shlex.join(["embtool", *arguments])


def _run(arguments: list[str], *, quietly: bool) -> None:
    if not quietly:
        print(f"$ {_typed(arguments)}", flush=True)
    invocation = parse(arguments)
    assert isinstance(invocation, Invocation)
    reply = invocation.call()
    if not quietly:
        reply.show(as_json=False)
        print()
    if reply.exit_code:
        raise SystemFailure(f"the demo failed at: {_typed(arguments)}")
