"""Lists what scripts and programs can rely on, by using embtool as they do.

`describe` gives facts, each a short line of text, under the command or call that they are about.
Run as a script, this prints them as JSON. fixtures/README.md says how the release's were saved.
"""

import contextlib
import inspect
import io
import json
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from unittest import mock

import numpy as np
import typer

import embtool
from embtool.cli.main import run

ANY = "any"  # The kind of a null, and of an object that is known by its attributes alone.
RECORD = {
    "program_key": "train",
    "table_name": "ads",
    "max_ids": 96,
    "max_uniques": 64,
    "sample_count": 256,
    "num_replica": 1,
    "feature_width": 8,
    "num_sc_per_chip": 4,
}

# Run in this order, in one directory, each with --json.
COMMAND_LINES = """
create a.emb ads:64:8 user:32:8 --optimizer adagrad --topology v5p-8 --dry-run
create a.emb ads:64:8 user:32:8 --optimizer adagrad --topology v5p-8 --stack auto --batch-size 32
load b.emb rows.npy --table ads --optimizer adagrad --shards 2 --dry-run
load b.emb rows.npy --table ads --optimizer adagrad --shards 2 --once first
load b.emb rows.npy --table ads --once first
update b.emb grads.npz --lr 0.1 --dry-run
update b.emb grads.npz --lr 0.1
store b.emb since.npz --since 1
axpy b.emb --add 0.5:rows.npy --scale 2 --dry-run
axpy b.emb --add 0.5:rows.npy --scale 2
axpy b.emb --add 0.5:grads.npz
store b.emb b.h5 --dry-run
store b.emb b.h5
store b.emb b.csv
store b.emb b.safetensors --no-slots --dtype int8
export b.emb b.npz
store a.emb checkpoint --format orbax
store b.emb tensorflow/ckpt --format tf
shard b.emb shards --shards 4 --dry-run
shard b.emb shards --shards 4
reshard b.emb --shards 4 --dry-run
reshard b.emb --shards 4
load b.emb shards --replace --shard-id 0
reshard b.emb copy.emb --shards 2
reshard checkpoint resharded --topology v6e-4
inspect a.emb --per-shard --stats
inspect checkpoint
inspect rows.npy
lookup b.emb 1 2 --slots --where
lookup b.emb --shard-id 0
lookup b.emb --ids bags.npz --combiner mean
lookup b.emb 1 2 --output found.npz
diff b.emb b.h5
diff b.emb rows.npy
verify b.emb
verify b.emb --quick
verify nan.npy
verify damaged.emb
report a.emb a.html --dry-run
report b.emb b.html
configure b.emb --optimizer adam --set lr=0.5 --dry-run
configure b.emb --optimizer adam --set lr=0.5 --set config=text
configure b.emb --keep 30
resize b.emb --rows 66 --dry-run
resize b.emb --rows 66
remap b.emb --old-keys old.txt
remap b.emb --new-keys new.txt --dry-run
remap b.emb --new-keys new.txt
lookup b.emb --key k5
rename b.emb ads=words --dry-run
rename b.emb ads=words
rollback b.emb 2 --dry-run
rollback b.emb 2
compact b.emb --dry-run
compact b.emb
compact b.emb --table ads
log b.emb
log b.emb -n 1
prune b.emb --keep 1 --dry-run
prune b.emb --keep 1
plan a.emb --topology v5p-16
plan ads:1000:8 user:100:8 --optimizer adam --stack auto --batch-size 4096 --reserve 1GiB
fdo record a.emb --from records.jsonl --dry-run
fdo record a.emb --from records.jsonl
fdo limits a.emb
fdo scan a.emb clicks.csv --batch-size 32
fdo scan a.emb clicks.csv --batch-size 32 --max-ids 1 --max-uniques 1 --check --per-batch
fdo scan a.emb clicks.csv --batch-size 32 --save --dry-run
fdo scan a.emb clicks.csv --batch-size 32 --save --quantile 0.5
fdo show a.emb
fdo limits a.emb --program-key scan --headroom 1.2
fdo export a.emb dump --program-key scan --dry-run
fdo export a.emb dump --program-key scan
fdo import a.emb dump --dry-run
fdo import a.emb dump
drop a.emb --table user --dry-run
drop a.emb --table user
log a.emb
demo kept
env
env --coordinator 127.0.0.1:8476 --num-processes 2 --process-id 0
inspect missing.emb
inspect a.emb --no-such-flag
store b.emb b.h5 --no-slots
compact b.emb --if-version 1
lookup damaged.emb 1
"""


def describe() -> dict[str, list[str]]:
    """Needs an empty working directory."""
    found = {**_commands(), **_python_names()}
    for folder, uses in (("commands", _command_results), ("calls", _call_results)):
        Path(folder).mkdir()
        with contextlib.chdir(folder):
            _write_inputs()
            found |= uses()
    return {subject: sorted(set(facts)) for subject, facts in found.items()}


def _write_inputs():
    rows = np.arange(64 * 8, dtype=np.float32).reshape(64, 8)
    np.save("rows.npy", rows)
    np.save("nan.npy", rows * np.nan)
    np.savez("grads.npz", ids=[1, 2], grads=rows[:2])
    np.savez("bags.npz", ids=[1, 2, 3], offsets=[0, 2, 3])
    Path("old.txt").write_text("".join(f"k{number}\n" for number in range(66)))
    Path("new.txt").write_text("".join(f"k{number}\n" for number in range(3, 70)))
    clicks = "".join(f"{number * 16 % 64},{number % 5}\n" for number in range(64))
    Path("clicks.csv").write_text(f"ads,user\n{clicks}")
    Path("records.jsonl").write_text(json.dumps(RECORD | {"table_name": "ads_user"}) + "\n")
    embtool.create("damaged.emb", "ads:64:8")
    shutil.rmtree("damaged.emb/data")


def _commands():
    """From the parser that `--help` builds, since the help itself hides some flags."""
    with mock.patch("typer.main.get_command", wraps=typer.main.get_command) as get_command:
        _run_line("--help")
    waiting = [("embtool", typer.main.get_command(*get_command.call_args.args))]
    found = {}
    for name, command in waiting:
        found[f"usage: {name}"] = list(_parameters_of_command(command))
        children = getattr(command, "commands", {})
        waiting += [(f"{name} {word}", child) for word, child in children.items()]
    return found


def _parameters_of_command(command):
    yield "exists"
    arguments = [item for item in command.params if item.param_type_name == "argument"]
    for item in command.params:
        is_argument = item in arguments
        for name in [f"argument {arguments.index(item)}"] if is_argument else item.opts:
            is_switch = getattr(item, "is_flag", False)
            yield f"{name} takes {'no' if is_switch else 'a'} value"
            if item.multiple or item.nargs == -1:
                yield f"{name} repeats"
            if item.required:
                yield f"{name} is required"
            else:
                yield f"{name} defaults to {_default(item.default)}"


class _Stdout(io.StringIO):
    """Raises `error` when it is first flushed, which is after a reply has been printed."""

    def __init__(self, error):
        super().__init__()
        self._error = error

    def flush(self):
        error, self._error = self._error, None
        if error:
            raise error


def _run_line(line, error=None):
    with (
        contextlib.redirect_stdout(_Stdout(error)) as out,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        return run(shlex.split(line)), out.getvalue()


def _command_results():
    found = {}
    runs = [(line, None) for line in COMMAND_LINES.strip().splitlines()]
    runs += [("verify a.emb --follow", KeyboardInterrupt), ("log b.emb -n 2", BrokenPipeError)]
    for line, error in runs:
        code, out = _run_line(f"{line} --json", error)
        facts = found[f"run: {line}"] = [f"exits with {code}"]
        for reply in out.splitlines():
            facts += _contents("json", json.loads(reply))
    for line in ("-h", "--help", "--version", "store -h", "fdo scan --help"):
        found[f"run: {line}"] = [f"exits with {_run_line(line)[0]}"]
    return found


def _python_names():
    found = {"python: embtool": list(_contents("__version__", embtool.__version__))}
    for name in embtool.__all__:
        value = getattr(embtool, name)
        facts = found[f"python: {name}"] = ["exists"]
        if inspect.isclass(value) and issubclass(value, Exception):
            bases = [base for base in embtool.__all__ if getattr(embtool, base) in value.__mro__]
            facts += [f"is a {base}" for base in bases]
            facts.append(f"exit_code is {value.exit_code}")
        else:
            facts += _parameters_of_function(value)
    for name in ("Cluster", "Pick", "Run", "Target"):
        options = getattr(embtool, name)()
        for field in inspect.signature(type(options)).parameters:
            found[f"python: {name}"].append(f".{field} is {_default(getattr(options, field))}")
    return found


def _parameters_of_function(function):
    for position, (name, item) in enumerate(inspect.signature(function).parameters.items()):
        if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD):
            yield f"{name} is argument {position}"
        if item.kind in (item.KEYWORD_ONLY, item.POSITIONAL_OR_KEYWORD):
            yield f"{name} is a keyword"
        if item.default is not item.empty:
            yield f"{name} defaults to {_default(item.default)}"
        elif item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            yield f"{name} is required"


def _default(value):
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if repr(value) == "<factory>" or value in ((), [], {}):
        return "empty"
    for options in (embtool.Pick(), embtool.Run(), embtool.Target()):
        if value == options:
            return f"{type(options).__name__}()"
    return "a group of one" if value is embtool.Run().group else repr(value)


def _calls():
    """Each function's result, in the order of one job."""
    import jax

    ads, dry = embtool.Pick(tables=["ads"]), embtool.Run(dry_run=True)
    stacked = embtool.Target(topology="v5p-8", stack="auto", batch_size=32)
    two, four = embtool.Target(shards=2), embtool.Target(shards=4)
    tables = ["ads:64:8", "user:32:8"]
    yield "create", embtool.create("a.emb", tables, optimizer="adagrad", target=stacked)
    once = embtool.Run(once="first")
    yield "load", embtool.load("b.emb", "rows.npy", pick=ads, optimizer="adagrad", run=once)
    yield "load again", embtool.load("b.emb", "rows.npy", pick=ads, run=once)
    yield "update dry run", embtool.update("b.emb", "grads.npz", lr=0.1, run=dry)
    yield "update", embtool.update("b.emb", dict(np.load("grads.npz")), lr=0.1)
    yield "store since", embtool.store("b.emb", "since.npz", since=1)
    yield "axpy", embtool.axpy("b.emb", [(0.5, "rows.npy")], scale=2)
    yield "store", embtool.store("b.emb", "b.h5")
    yield "store dry run", embtool.store("b.emb", "b.npz", run=dry)
    yield "store int8", embtool.store("b.emb", "b.safetensors", slots=False, dtype="int8")
    yield "store orbax", embtool.store("a.emb", "checkpoint", format="orbax")
    yield "shard", embtool.shard("b.emb", "shards", target=four)
    yield "reshard a set", embtool.reshard("b.emb", target=two)
    yield "reshard to a copy", embtool.reshard("shards", "copy", target=two)
    yield "inspect", embtool.inspect("a.emb", stats=True)
    yield "inspect a checkpoint", embtool.inspect("checkpoint")
    yield "inspect: shard_rows", embtool.inspect("a.emb").shard_rows("ads")
    yield "lookup", embtool.lookup("b.emb", [1, 2], slots=True)
    yield "lookup: where", embtool.lookup("b.emb", [1, 2]).where()
    yield "lookup bags", embtool.lookup("b.emb", [[1, 2], [3]], combiner="sum")
    yield "lookup_batches", next(embtool.lookup_batches("b.emb", [1, 2]))
    yield "save_rows", embtool.save_rows(embtool.lookup_batches("b.emb", [1]), "found.npy")
    yield "diff", embtool.diff("b.emb", "rows.npy")
    yield "verify", embtool.verify("b.emb")
    yield "verify with a problem", embtool.verify("nan.npy")
    yield "follow", next(embtool.follow("b.emb"))
    yield "report", embtool.report("b.emb", "b.html", run=dry)
    yield "configure", embtool.configure("b.emb", optimizer="adam", settings={"lr": 1}, keep=30)
    yield "resize", embtool.resize("b.emb", 66)
    yield "remap", embtool.remap("b.emb", "new.txt", old_keys="old.txt")
    yield "rename", embtool.rename("b.emb", {"ads": "words"})
    yield "rollback", embtool.rollback("b.emb", 2)
    yield "compact", embtool.compact("b.emb")
    yield "log", embtool.log("b.emb")
    yield "prune", embtool.prune("b.emb", keep=1)
    yield "plan", embtool.plan("a.emb", topologies=["v5p-16"])
    record = embtool.FdoRecord(**RECORD | {"table_name": "ads_user"})
    yield "fdo_record", embtool.fdo_record("a.emb", record)
    limits = {"max_ids": 1, "max_uniques": 1}
    yield "fdo_scan", embtool.fdo_scan("a.emb", "clicks.csv", batch_size=32, save=True, **limits)
    yield "fdo_show", embtool.fdo_show("a.emb")
    yield "fdo_limits", embtool.fdo_limits("a.emb", program_key="scan")
    yield "fdo_export", embtool.fdo_export("a.emb", "dump", program_key="scan")
    yield "fdo_import", embtool.fdo_import("a.emb", "dump")
    placed = embtool.to_mesh("a.emb", jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",)))
    yield "to_mesh", placed
    yield "from_mesh", embtool.from_mesh("a.emb", placed.arrays, like=placed, step=7)
    yield "drop", embtool.drop("a.emb", pick=ads)
    yield "prepare_demo", embtool.prepare_demo("demo")
    yield "env", embtool.env(embtool.Cluster(coordinator="127.0.0.1:8476", size=2))
    with embtool.join_cluster(embtool.Cluster()) as group:
        yield "join_cluster", {"rank": group.rank, "size": group.size, "is_chief": group.is_chief}
    try:
        embtool.lookup("damaged.emb", [1])
    except embtool.Damaged as error:
        yield "Damaged.problem", [error.problem]


def _call_results():
    found = {}
    for name, result in _calls():
        found[f"call: {name}"] = list(_contents("result", result))
        for method, value in _attributes(result):
            if inspect.ismethod(value):
                found[f"call: {name}: .{method}()"] = ["exists", *_parameters_of_function(value)]
    return found


def _attributes(value):
    """The public attributes of an object of embtool's own."""
    if type(value).__module__.partition(".")[0] != "embtool":
        return []
    return [(name, getattr(value, name)) for name in dir(value) if not name.startswith("_")]


_KINDS = {
    "bool": bool | np.bool_,
    "int": int | np.integer,
    "float": float | np.floating,
    "str": str,
    "bytes": bytes,
    "pathlib.Path": Path,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "mapping": Mapping,
    "sequence": Sequence,
    "set": Set,
    ANY: object,
}


def _contents(path, value) -> Iterator[str]:
    """The path and kind of everything in a value. The items of a sequence share one path."""
    kind = next(kind for kind, types in _KINDS.items() if isinstance(value, types))
    yield f"{path}: {kind}"
    if path.endswith(".origin"):  # A format's own notes on a table, which no page describes.
        return
    if kind == "mapping":
        for key, item in value.items():
            yield from _contents(f"{path}[{key}]", item)
    elif kind == "sequence":
        for item in value:
            yield from _contents(f"{path}[]", item)
    else:
        for name, item in _attributes(value):
            if not inspect.isroutine(item):
                yield from _contents(f"{path}.{name}", item)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        print(json.dumps(describe(), indent=0))
