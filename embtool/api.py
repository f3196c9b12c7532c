"""The public API. Every name here keeps working in later releases; no other name is promised."""

from embtool.core.errors import BadInput, Conflict, Damaged, EmbtoolError, SystemFailure
from embtool.core.target import Target
from embtool.engine.run import Run
from embtool.fdo.records import FdoRecord
from embtool.ops.create import create
from embtool.ops.demo import prepare_demo
from embtool.ops.diff import diff
from embtool.ops.env import env
from embtool.ops.fdo_records import fdo_record, fdo_show
from embtool.ops.inspect import inspect
from embtool.ops.load import load
from embtool.ops.lookup import lookup, lookup_batches
from embtool.ops.sources import Pick
from embtool.ops.store import reshard, shard, store
from embtool.ops.update import update
from embtool.ops.verify import verify

__all__ = [
    "BadInput",
    "Conflict",
    "Damaged",
    "EmbtoolError",
    "FdoRecord",
    "Pick",
    "Run",
    "SystemFailure",
    "Target",
    "create",
    "diff",
    "env",
    "fdo_record",
    "fdo_show",
    "inspect",
    "load",
    "lookup",
    "lookup_batches",
    "prepare_demo",
    "reshard",
    "shard",
    "store",
    "update",
    "verify",
]
