"""The public API. Every name here keeps working in later releases; no other name is promised.

`X as X` tells type checkers that a name is exported. At run time, `embtool` reads this list and
imports only the module of the name that is asked for.
"""

import typing as _typing

from embtool.cluster.processes import join_cluster as join_cluster
from embtool.cluster.roles import Cluster as Cluster
from embtool.engine.group import Group as Group
from embtool.engine.plan import Plan as Plan
from embtool.engine.run import Run as Run
from embtool.errors import BadInput as BadInput
from embtool.errors import Conflict as Conflict
from embtool.errors import Damaged as Damaged
from embtool.errors import EmbtoolError as EmbtoolError
from embtool.errors import Problem as Problem
from embtool.errors import SystemFailure as SystemFailure
from embtool.fdo.limits.advice import FdoLimits as FdoLimits
from embtool.fdo.statistics.records import FdoRecord as FdoRecord
from embtool.fdo.statistics.scans import Scan as Scan
from embtool.fdo.statistics.scans import Setup as Setup
from embtool.fdo.statistics.scans import Trial as Trial
from embtool.layout.layout import Layout as Layout
from embtool.layout.layout import Limits as Limits
from embtool.layout.layout import Stack as Stack
from embtool.layout.memory import Estimates as Estimates
from embtool.layout.memory import StackDemand as StackDemand
from embtool.layout.target import Target as Target
from embtool.ops.change.axpy.axpy import axpy as axpy
from embtool.ops.change.configure import configure as configure
from embtool.ops.change.drop import drop as drop
from embtool.ops.change.remap import remap as remap
from embtool.ops.change.rename import rename as rename
from embtool.ops.change.reset import reset as reset
from embtool.ops.change.resize import resize as resize
from embtool.ops.change.update import update as update
from embtool.ops.demo import prepare_demo as prepare_demo
from embtool.ops.env import env as env
from embtool.ops.fdo.files import fdo_export as fdo_export
from embtool.ops.fdo.files import fdo_import as fdo_import
from embtool.ops.fdo.limits import fdo_limits as fdo_limits
from embtool.ops.fdo.records import FdoStatistics as FdoStatistics
from embtool.ops.fdo.records import fdo_record as fdo_record
from embtool.ops.fdo.records import fdo_show as fdo_show
from embtool.ops.fdo.scan import FdoScan as FdoScan
from embtool.ops.fdo.scan import fdo_scan as fdo_scan
from embtool.ops.history import compact as compact
from embtool.ops.history import log as log
from embtool.ops.history import prune as prune
from embtool.ops.history import rollback as rollback
from embtool.ops.move.create import create as create
from embtool.ops.move.load import load as load
from embtool.ops.move.mesh.mesh import MeshTables as MeshTables
from embtool.ops.move.mesh.mesh import from_mesh as from_mesh
from embtool.ops.move.mesh.mesh import to_mesh as to_mesh
from embtool.ops.move.reshard import reshard as reshard
from embtool.ops.move.store import shard as shard
from embtool.ops.move.store import store as store
from embtool.ops.outputs import Written as Written
from embtool.ops.plan import Planning as Planning
from embtool.ops.plan import SlicePlan as SlicePlan
from embtool.ops.plan import StackPlan as StackPlan
from embtool.ops.plan import plan as plan
from embtool.ops.read.diff import Difference as Difference
from embtool.ops.read.diff import TableDifference as TableDifference
from embtool.ops.read.diff import diff as diff
from embtool.ops.read.find.find import Found as Found
from embtool.ops.read.find.find import FoundRows as FoundRows
from embtool.ops.read.find.find import find as find
from embtool.ops.read.inspect import Inspection as Inspection
from embtool.ops.read.inspect import Statistics as Statistics
from embtool.ops.read.inspect import inspect as inspect
from embtool.ops.read.keys import keys as keys
from embtool.ops.read.lookup.lookup import Rows as Rows
from embtool.ops.read.lookup.lookup import lookup as lookup
from embtool.ops.read.lookup.lookup import lookup_batches as lookup_batches
from embtool.ops.read.lookup.save_rows import save_rows as save_rows
from embtool.ops.read.report.report import report as report
from embtool.ops.read.verify.verify import Verification as Verification
from embtool.ops.read.verify.verify import follow as follow
from embtool.ops.read.verify.verify import verify as verify
from embtool.ops.sources import Pick as Pick
from embtool.tables.table import Feature as Feature
from embtool.tables.table import Optimizer as Optimizer
from embtool.tables.table import RowType as RowType
from embtool.tables.table import Table as Table
from embtool.tableset import Commit as Commit
from embtool.tableset import DiskUse as DiskUse
from embtool.tableset import LogEntry as LogEntry

if not _typing.TYPE_CHECKING:  # A type checker cannot read a computed list.
    __all__ = [name for name in dir() if not name.startswith("_")]
