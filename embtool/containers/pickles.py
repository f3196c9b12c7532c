"""Python pickles as inert data. Nothing that one names is imported, looked up or called.

`pickletools` decodes the opcodes. `pickle.Unpickler` is not used, since a few bytes can make it
allocate gigabytes or overflow the C stack, whatever its `find_class` returns.
"""

import io
import itertools
import pickle
import pickletools
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO, Any, cast

from embtool.errors import BrokenSource
from embtool.storage.blobs import Blob
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.units import format_size

MAX_DEPTH = 200
_MOST_KEY_PARTS = 100  # Hashing a tuple visits all of it, however often its parts are shared.
# Where warnings are errors, a bad escape in protocol 0 raises one.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, DeprecationWarning)
Value = Any  # Whatever a pickle holds. Its reader checks each part that it uses.
Hook = Callable[[Value], Value]


@dataclass(frozen=True)
class Global:
    """The name of a class or a function."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(frozen=True, eq=False)
class Persistent:
    """A reference to something that is stored outside the pickle."""

    id: Value


@dataclass(eq=False, repr=False)
class Call:
    """The object that `function(*arguments)` would make, with what the pickle then puts in it.

    is_new: `function` is a class, whose `__init__` would be skipped.
    """

    function: Value
    arguments: tuple[Value, ...] = ()
    state: Value = None
    is_new: bool = False
    items: list[Value] = field(default_factory=list)
    entries: dict[Value, Value] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.function) if isinstance(self.function, Global) else ""

    @property
    def fields(self) -> dict[Value, Value]:
        """Its attributes, be they in a `__dict__` or in slots."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {key: item for it in parts if isinstance(it, dict) for key, item in it.items()}


def _unchanged(value: Value) -> Value:
    return value


def load(file: Blob, start: int = 0, interpret: Hook = _unchanged) -> tuple[Value, int]:
    """The pickle at `start`, and where it ends.

    interpret: it is given each new `Call` and `Persistent`, and returns what stands for that.
    """
    stream, machine = _Bounded(file, start), _Machine(interpret)
    try:
        for opcode, argument, _ in pickletools.genops(cast(IO[bytes], stream)):
            machine.run(opcode.name, argument)
        (value,) = machine.stack
        _check_depth(value, set(), 0)
    except _DAMAGE as error:
        raise BrokenSource(f"{file.name} has a damaged pickle: {str(error)[:120]}.") from None
    return value, stream.position


class _Bounded:
    """What `genops` needs of a file. A length in the pickle is not believed."""

    def __init__(self, file: Blob, start: int) -> None:
        self._file, self._stream, self.position = file, file.stream(), start
        self._end = min(file.size, start + MAX_HEADER_BYTES)
        self._stream.seek(start)

    def read(self, size: int) -> bytes:
        self.position += size
        if self.position > self._file.size:
            raise self._file.cut_short()
        if self.position > self._end:
            raise BrokenSource(
                f"{self._file.name} has a pickle of more than {format_size(MAX_HEADER_BYTES)}. "
                "Save large arrays as tensors."
            )
        return self._stream.read(size)

    def readline(self) -> bytes:
        line = self._stream.readline(self._end - self.position)
        self.position += len(line)
        return line


_LITERALS = frozenset(
    {
        *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
        *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "NONE"),
        *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    }
)


class _Machine:
    """The pickle machine, with records in place of objects."""

    def __init__(self, interpret: Hook) -> None:
        self.stack: list[Value] = []
        self._outer: list[list[Value]] = []
        self._memo: dict[int, Value] = {}
        self._interpret = interpret

    def run(self, opcode: str, argument: Value) -> None:
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                self.stack.append(self._memo[argument])
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = self.stack[-1]
            case "MARK":
                self._outer.append(self.stack)
                self.stack = []
            case "SETITEM" | "SETITEMS":
                pairs = self._marked() if opcode == "SETITEMS" else self._last(2)
                target = self.stack[-1]
                (target.entries if isinstance(target, Call) else target).update(_entries(pairs))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._last(1) if opcode == "APPEND" else self._marked()
                target = self.stack[-1].arguments[0] if opcode == "ADDITEMS" else self.stack[-1]
                (target.items if isinstance(target, Call) else target).extend(items)
            case "BUILD":
                state = self.stack.pop()
                if not isinstance(self.stack[-1], Call):
                    raise ValueError("it gives a state to what is no object")
                self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = argument if opcode in _LITERALS else self._made(opcode, argument)
                is_record = isinstance(value, Call | Persistent)
                self.stack.append(self._interpret(value) if is_record else value)

    def _made(self, opcode: str, argument: Value) -> Value:
        match opcode:
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._last(int(opcode[-1])))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._last(2)
                if not isinstance(arguments, tuple):
                    raise ValueError("the arguments of a call are no tuple")
                return Call(function, arguments, is_new=opcode == "NEWOBJ")
            case "EMPTY_TUPLE" | "TUPLE":
                return tuple(self._marked()) if opcode == "TUPLE" else ()
            case "EMPTY_DICT" | "DICT":
                return _entries(self._marked()) if opcode == "DICT" else {}
            case "EMPTY_LIST" | "LIST":
                return self._marked() if opcode == "LIST" else []
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "BINPERSID":
                return Persistent(self.stack.pop())
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = argument.split(" ") if opcode == "GLOBAL" else self._last(2)
                # A line break would end the name when it is written again.
                if not (str.isprintable(module) and str.isprintable(name)):
                    raise ValueError("a class has an unprintable name")
                return Global(module, name)
            case "NEWOBJ_EX":
                return Call(Global("copyreg", "__newobj_ex__"), tuple(self._last(3)))
            case "EMPTY_SET":
                return Call(Global("builtins", "set"), ([],))
            case "FROZENSET":
                return Call(Global("builtins", "frozenset"), (self._marked(),))
            case "BYTEARRAY8":
                return Call(Global("builtins", "bytearray"), (bytes(argument),))
        raise ValueError(f"embtool does not read the opcode {opcode}")

    def _last(self, count: int) -> list[Value]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Value]:
        items, self.stack = self.stack, self._outer.pop()
        return items


def _entries(pairs: list[Value]) -> dict[Value, Value]:
    for key in pairs[::2]:
        parts = [key]
        for part in parts:
            parts += part if isinstance(part, tuple) else ()
            if len(parts) > _MOST_KEY_PARTS:
                raise ValueError(f"a key has more than {_MOST_KEY_PARTS} parts")
    return dict(zip(pairs[::2], pairs[1::2], strict=True))


def _check_depth(value: Value, seen: set[int], depth: int) -> None:
    parts: Iterable[Value]
    if isinstance(value, Call):
        parts = (value.function, value.arguments, value.items, value.entries, value.state)
    elif isinstance(value, Persistent):
        parts = (value.id,)
    elif isinstance(value, dict):
        parts = itertools.chain(*value.items())
    elif isinstance(value, list | tuple):
        parts = value
    else:
        return
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if id(value) not in seen:
        seen.add(id(value))
        for part in parts:
            _check_depth(part, seen, depth + 1)


def dump(value: Value, spell: Hook = _unchanged) -> bytes:
    """A pickle of protocol 2, the only one that `torch.load(weights_only=True)` reads.

    spell: it gives a `Call` or a `Persistent` for each value of a class that `load` never makes.
    """
    writer = _Writer(spell)
    writer.put(value)
    return pickle.PROTO + b"\2" + writer.out.getvalue() + pickle.STOP


class _Writer:
    def __init__(self, spell: Hook) -> None:
        self.out = io.BytesIO()
        self._spell = spell
        self._memo: dict[object, int] = {}
        self._kept: list[Value] = []  # So that no `id` is used twice.

    def put(self, value: Value) -> None:
        write = self.out.write
        if value is None or isinstance(value, int | float):
            write(pickle.dumps(value, 2)[2:-1])
        elif (number := self._memo.get(_identity(value))) is not None:
            write(pickle.LONG_BINGET + struct.pack("<I", number))
        elif isinstance(value, dict | list):
            write(pickle.EMPTY_DICT if isinstance(value, dict) else pickle.EMPTY_LIST)
            self._remember(value)
            self._fill(value)
        elif isinstance(value, Call):
            self.put(value.function)
            self.put(value.arguments)
            write(pickle.NEWOBJ if value.is_new else pickle.REDUCE)
            self._remember(value)
            self._fill(value.items)
            self._fill(value.entries)
            if value.state is not None:
                self.put(value.state)
                write(pickle.BUILD)
        else:
            self._put_immutable(value)
            self._remember(value)

    def _put_immutable(self, value: Value) -> None:
        write = self.out.write
        if isinstance(value, str):
            data = value.encode(errors="surrogatepass")
            write(pickle.BINUNICODE + struct.pack("<I", len(data)) + data)
        elif isinstance(value, tuple):
            write(pickle.MARK)
            for part in value:
                self.put(part)
            write(pickle.TUPLE)
        elif isinstance(value, bytes):
            self.put(Call(Global("_codecs", "encode"), (value.decode("latin1"), "latin1")))
        elif isinstance(value, Global) and "." in value.name:
            outer, _, name = value.name.rpartition(".")
            self.put(Call(Global("builtins", "getattr"), (Global(value.module, outer), name)))
        elif isinstance(value, Global):
            write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        elif isinstance(value, Persistent):
            self.put(value.id)
            write(pickle.BINPERSID)
        else:
            self.put(self._spell(value))

    def _fill(self, content: dict[Value, Value] | list[Value]) -> None:
        if content:
            self.out.write(pickle.MARK)
            for part in itertools.chain(*content.items()) if isinstance(content, dict) else content:
                self.put(part)
            self.out.write(pickle.SETITEMS if isinstance(content, dict) else pickle.APPENDS)

    def _remember(self, value: Value) -> None:
        self._memo[_identity(value)] = len(self._kept)
        self.out.write(pickle.LONG_BINPUT + struct.pack("<I", len(self._kept)))
        self._kept.append(value)


def _identity(value: Value) -> object:
    return value if isinstance(value, str | Global) else id(value)
