import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.ops.compiling.compiler import OFFLINE
from embtool.ops.plan import plan
from tests.support import (
    ROOT,
    arrays_of,
    assert_same_bits,
    child_environment,
    peer_python,
    random_rows,
    without_network,
)


def with_devices(count):
    return child_environment(XLA_FLAGS=f"--xla_force_host_platform_device_count={count}")


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], env=with_devices(8), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_on_eight_devices(tmp_path):
    cases = ROOT / "tests" / "support" / "mesh_cases.py"
    options = ("-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}")
    assert " passed" in python("-m", "pytest", *options, cases)


def test_rows_do_not_go_back_under_other_keys(cli):
    import jax

    for name, text in {"first": "a\nbc\n", "swapped": "bc\na\n", "recut": "ab\nc\n"}.items():
        Path(name).write_text(text)
    cli("create s t:2:8")
    cli("remap s --old-keys first --new-keys first")
    before = arrays_of("s")["parameters"]
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
    placed = embtool.to_mesh("s", mesh, target=embtool.Target(shards=2))
    for name in ("swapped", "recut"):
        cli(f"remap s --new-keys {name}")
        with pytest.raises(embtool.BadInput, match="other keys"):
            embtool.from_mesh("s", placed.arrays, like=placed)
    cli("remap s --new-keys first")
    embtool.from_mesh("s", placed.arrays, like=placed)
    assert_same_bits(embtool.lookup("s", keys=["a", "bc"]).parameters, before)


@pytest.mark.parametrize("memory", [1 << 17, 1 << 29])
def test_arrays_get_the_trainers_device_layout(cli, monkeypatch, memory):
    import jax
    from jax.experimental.layout import Layout

    from embtool.ops.move.mesh import device_rows

    # A CPU has no tiles, so another layout than its default stands in for the trainers'.
    monkeypatch.setattr(device_rows, "_KINDS", {"cpu"})
    monkeypatch.setattr(device_rows, "_TRAINERS_LAYOUT", Layout(major_to_minor=(1, 0)))
    cli("create s t:3001:20")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
    run = embtool.Run(memory=memory)
    placed = embtool.to_mesh("s", mesh, target=embtool.Target(shards=2), run=run)
    assert placed.arrays["t"]["parameters"].format.layout.major_to_minor == (1, 0)
    embtool.from_mesh("back", placed.arrays, like=placed, run=run)
    assert_same_bits(arrays_of("back"), arrays_of("s"))


@pytest.mark.oracle
def test_the_tpu_compiler_copies_no_table_in_that_layout():
    script = ROOT / "tests" / "oracles" / "compile_table_layout.py"
    command = [*without_network(), peer_python("tpu"), "-P", script]
    printed = subprocess.check_output(command, env=child_environment(**OFFLINE), text=True)
    copies = json.loads(printed.splitlines()[-1])
    assert copies.pop("step in the default layout") >= 1
    assert list(copies) == ["step", "put", "fetch"]
    assert max(copies.values()) < 0.05


PLACE = """
import sys, jax, numpy as np, embtool
from embtool.ops.move.mesh.mesh import to_mesh
out = {}
for case, topology in zip(sys.argv[1::2], sys.argv[2::2]):
    devices, _, batch = map(int, case.split(","))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("x",))
    target = embtool.Target(topology=topology, stack="auto", batch_size=batch)
    for name, arrays in to_mesh("t.npz", mesh, target=target).arrays.items():
        out[f"{case}/{name}"] = arrays["parameters"]
np.savez("ours.npz", **out)
"""


@pytest.mark.oracle
def test_arrays_and_plans_equal_the_librarys_stacking():
    shapes = [(1003, 12), (5, 16), (300, 3), (129, 9), (2000, 8), (64, 16)]
    np.savez("t.npz", **{f"t{n}/parameters": random_rows(*s, n) for n, s in enumerate(shapes)})
    cases = {"8,4,64": "v5p-16", "8,2,262144": "v6e-8", "4,4,64": "v5p-8"}
    script = ROOT / "tests" / "oracles" / "stack_tables.py"
    subprocess.run([peer_python("sparsecore"), script, "t.npz", "theirs.npz", *cases], check=True)
    python("-c", PLACE, *(word for case in cases.items() for word in case))
    with np.load("ours.npz") as ours, np.load("theirs.npz") as theirs:
        expected = dict(theirs)
        assert_same_bits(dict(ours), expected)
    for case, topology in cases.items():
        devices, _, batch = map(int, case.split(","))
        (planned,) = plan("t.npz", topologies=topology, stack="auto", batch_size=batch).slices
        assert {f"{case}/{item.name}": item.bytes_per_device for item in planned.stacks} == {
            key: values.nbytes // devices for key, values in expected.items() if case in key
        }


TRAIN = """
import sys
from embtool.cluster.processes import join_cluster
from embtool.cluster.roles import Cluster
with join_cluster(Cluster(coordinator=sys.argv[1], size=2, rank=int(sys.argv[2]))):
    import jax, numpy as np
    from embtool.ops.move.mesh.mesh import from_mesh, to_mesh
    opened = set()
    sys.addaudithook(lambda event, args: event == "open" and opened.add(str(args[0])))
    devices = jax.devices()
    mesh = jax.sharding.Mesh(np.array(devices[4:] + devices[:4]), ("x",))
    placed = to_mesh("s", mesh)
    print("read", *sorted(name[-8:] for name in opened if "data/" in name and ".h5" in name))
    from_mesh("s", jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree))(placed.arrays),
              like=placed, step=3)
"""


@pytest.mark.slow
def test_two_processes_each_move_their_own_shards(cli):
    cli("create s a:5000:12 b:77:9 --optimizer rmsprop --topology v5p-16 --stack auto")
    before = {name: arrays_of("s", name) for name in "ab"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = {"env": with_devices(4), "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", TRAIN, address, rank], **options) for rank in "01"
    ]
    try:
        said = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "read 00001.h5\n" in said[0]
    assert "read 00000.h5\n" in said[1]
    for name, arrays in before.items():
        assert_same_bits(arrays_of("s", name), {key: 2 * x for key, x in arrays.items()})
    assert (embtool.inspect("s").version, embtool.inspect("s").tables["b"].step) == (2, 3)
