"""The public API. Every name here keeps working in later releases; no other name is promised."""

from embtool.cluster.processes import join_cluster
from embtool.cluster.roles import Cluster
from embtool.engine.run import Run
from embtool.errors import BadInput, Conflict, Damaged, EmbtoolError, SystemFailure
from embtool.fdo.statistics.records import FdoRecord
from embtool.layout.target import Target
from embtool.ops.change.axpy.axpy import axpy
from embtool.ops.change.configure import configure
from embtool.ops.change.drop import drop
from embtool.ops.change.rename import rename
from embtool.ops.change.update import update
from embtool.ops.change.vocabulary import remap, resize
from embtool.ops.demo import prepare_demo
from embtool.ops.env import env
from embtool.ops.fdo.files import fdo_export, fdo_import
from embtool.ops.fdo.limits import fdo_limits
from embtool.ops.fdo.records import fdo_record, fdo_show
from embtool.ops.fdo.scan import fdo_scan
from embtool.ops.history import compact, log, prune, rollback
from embtool.ops.move.create import create
from embtool.ops.move.load import load
from embtool.ops.move.mesh.mesh import MeshTables, from_mesh, to_mesh
from embtool.ops.move.reshard import reshard
from embtool.ops.move.store import shard, store
from embtool.ops.plan import plan
from embtool.ops.read.diff import diff
from embtool.ops.read.inspect import inspect
from embtool.ops.read.lookup.lookup import lookup, lookup_batches
from embtool.ops.read.lookup.save_rows import save_rows
from embtool.ops.read.report.report import report
from embtool.ops.read.verify.verify import follow, verify
from embtool.ops.sources import Pick

__all__ = [
    "BadInput",
    "Cluster",
    "Conflict",
    "Damaged",
    "EmbtoolError",
    "FdoRecord",
    "MeshTables",
    "Pick",
    "Run",
    "SystemFailure",
    "Target",
    "axpy",
    "compact",
    "configure",
    "create",
    "diff",
    "drop",
    "env",
    "fdo_export",
    "fdo_import",
    "fdo_limits",
    "fdo_record",
    "fdo_scan",
    "fdo_show",
    "follow",
    "from_mesh",
    "inspect",
    "join_cluster",
    "load",
    "log",
    "lookup",
    "lookup_batches",
    "plan",
    "prepare_demo",
    "prune",
    "remap",
    "rename",
    "report",
    "reshard",
    "resize",
    "rollback",
    "save_rows",
    "shard",
    "store",
    "to_mesh",
    "update",
    "verify",
]
