"""The public API. Every name here keeps working in later releases; no other name is promised."""

from embtool.cluster.processes import join_cluster
from embtool.cluster.roles import Cluster
from embtool.core.errors import BadInput, Conflict, Damaged, EmbtoolError, SystemFailure
from embtool.core.target import Target
from embtool.engine.run import Run
from embtool.fdo.records import FdoRecord
from embtool.ops.axpy import axpy
from embtool.ops.configure import configure
from embtool.ops.create import create
from embtool.ops.demo import prepare_demo
from embtool.ops.diff import diff
from embtool.ops.env import env
from embtool.ops.fdo_files import fdo_export, fdo_import
from embtool.ops.fdo_records import fdo_record, fdo_show
from embtool.ops.fdo_scan import fdo_scan
from embtool.ops.fdo_stored import fdo_limits
from embtool.ops.history import compact, log, prune, rollback
from embtool.ops.inspect import inspect
from embtool.ops.load import load
from embtool.ops.lookup import lookup, lookup_batches, save_rows
from embtool.ops.mesh import MeshTables, from_mesh, to_mesh
from embtool.ops.plan import plan
from embtool.ops.report import report
from embtool.ops.reshard import reshard
from embtool.ops.sources import Pick
from embtool.ops.store import shard, store
from embtool.ops.table_names import drop, rename
from embtool.ops.update import update
from embtool.ops.verify import follow, verify
from embtool.ops.vocabulary import remap, resize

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
