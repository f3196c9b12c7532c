import shlex
from dataclasses import replace
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, Sharing, together, usage
from embtool.cli.flags import CarriedOption, PickFromSource, Reading, SourceArgument
from embtool.cli.output.carried import left_out_remarks
from embtool.cli.output.replies import Reply
from embtool.ops.read.verify.verify import Verification, follow, verify
from embtool.ops.sources import split_version
from embtool.units import counted


def _sharing(source: str, following: bool, spec: str | None) -> Sharing:
    return Sharing.CHIEF_ALONE if following else together([source], small_files=[spec])


DECLARATION = Declaration(Section.READ, _sharing, evaluator_runs_it=True)


def command(
    source: SourceArgument,
    pick: PickFromSource,
    run: Reading,
    as_json: bool,
    quick: Annotated[bool, usage("--quick", "Check the files, but read no rows.")] = False,
    following: Annotated[
        bool, usage("--follow", "Go on to verify each new version, a line each.")
    ] = False,
    carried: CarriedOption = False,
) -> Reply:
    """Check files, checksums and values. Exits 1 on a problem.

    embtool verify ads.emb
    embtool verify ads.emb --follow

    With --follow, --json prints an object a line, one for each version.
    """
    if following:
        for found in follow(source, pick=pick, quick=quick, carried=carried, run=run):
            one_line_reply(source, found).show(as_json)
    found = verify(source, pick=pick, quick=quick, carried=carried, run=run)
    remarks = left_out_remarks(found.carried_left_out, carried)
    if any(problem.kind == "unhealthy" and problem.table for problem in found.problems):
        remarks.append(f"to list the rows: embtool find {shlex.quote(source)} --unhealthy")
    return replace(verification_reply(source, found), remarks=remarks)


def one_line_reply(source: str, found: Verification) -> Reply:
    reply = verification_reply(f"{split_version(source)[0]}@{found.version}", found)
    *problems, verdict = reply.lines
    return replace(reply, lines=[f"{verdict}: {' '.join(problems)}" if problems else verdict])


def verification_reply(source: str, found: Verification) -> Reply:
    data = {
        "ok": found.ok,
        "version": found.version,
        "fingerprint": found.fingerprint,
        "fingerprints": found.fingerprints,
        "problems": [vars(problem) for problem in found.problems],
        "carried_fingerprint": found.carried_fingerprint,
        "carried_left_out": found.carried_left_out,
    }
    verdict = "ok" if found.ok else counted(len(found.problems), "problem")
    fingerprint = f", fingerprint {found.fingerprint}" if found.fingerprint else ""
    if found.carried_fingerprint:
        fingerprint += f", carried arrays {found.carried_fingerprint}"
    lines = [*(problem.message for problem in found.problems), f"{source}: {verdict}{fingerprint}"]
    return Reply(data, lines, exit_code=0 if found.ok else 1)
