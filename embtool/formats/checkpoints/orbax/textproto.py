"""Text protocol buffers without their schema, so that fields of a later version are kept.

A message is JSON: for each field, a list of messages or of values as they were spelled.
"""

from collections.abc import Iterable, Iterator

from google.protobuf import text_encoding, text_format

Message = dict[str, list["str | Message"]]
_CLOSERS = {"{": "}", "<": ">"}


def parse(lines: Iterable[str]) -> Message:
    try:
        return _message(text_format.Tokenizer(lines), "")
    except text_format.ParseError as error:
        raise ValueError(f"line {error.GetLine()} is not part of a text protocol buffer") from None


def _message(tokens: text_format.Tokenizer, closer: str) -> Message:
    message: Message = {}
    while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
        values = message.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return message


def _value(tokens: text_format.Tokenizer) -> str | Message:
    token = tokens.token
    if token.startswith(("'", '"')):
        return f'"{text_encoding.CEscape(tokens.ConsumeByteString(), as_utf8=False)}"'
    if not (token in _CLOSERS or token[-1:].isalnum() or token.endswith((".", "_"))):
        raise tokens.ParseError("Expected a value.")  # type: ignore[arg-type]  # Its stub is wrong.
    tokens.NextToken()
    return _message(tokens, _CLOSERS[token]) if token in _CLOSERS else token


def render(message: Message, indent: str = "") -> Iterator[str]:
    for name, values in message.items():
        for value in values:
            if isinstance(value, dict):
                yield f"{indent}{name} {{\n"
                yield from render(value, indent + "  ")
                yield f"{indent}}}\n"
            else:
                yield f"{indent}{name}: {value}\n"


def children(message: Message, name: str) -> list[Message]:
    values = message.get(name, [])
    found = [value for value in values if isinstance(value, dict)]
    if len(found) < len(values):
        raise ValueError(f"{name} is not a message")
    return found


def _scalars(message: Message, name: str) -> list[str]:
    values = message.get(name, [])
    found = [value for value in values if isinstance(value, str)]
    if len(found) < len(values):
        raise ValueError(f"{name} is a message, not a value")
    return found


def scalar(message: Message, name: str, default: str = "") -> str:
    """A field's value as it was spelled. If it is given twice, the last one counts."""
    return (_scalars(message, name) or [default])[-1]


def integers(message: Message, name: str) -> tuple[int, ...]:
    texts = _scalars(message, name)
    values = tuple(text_format.ParseInteger(text, is_signed=True, is_long=True) for text in texts)
    if any(value < 0 for value in values):
        raise ValueError(f"{name} is negative")
    return values


def integer(message: Message, name: str) -> int:
    return (integers(message, name) or (0,))[-1]


def number(message: Message, name: str) -> float:
    return text_format.ParseFloat(scalar(message, name, "0"))


def boolean(message: Message, name: str) -> bool:
    return text_format.ParseBool(scalar(message, name, "false"))


def string(message: Message, name: str) -> str:
    if not (value := scalar(message, name, '""')).startswith('"'):
        raise ValueError(f"{name} is not in quotes")
    return text_encoding.CUnescape(value[1:-1]).decode()


def spelled(value: object) -> str | Message:
    if isinstance(value, str):
        return f'"{text_encoding.CEscape(value.encode(), as_utf8=False)}"'
    return value if isinstance(value, dict) else str(value).lower()


def updated(old: Message, **fields: object) -> Message:
    """`fields` in their order, then the other fields of `old`. Zeros are left out, as in proto3."""
    new = {
        name: [spelled(item) for item in (value if isinstance(value, list | tuple) else [value])]
        for name, value in fields.items()
        if value
    }
    return new | without(old, *fields)


def without(message: Message, *names: str) -> Message:
    return {name: values for name, values in message.items() if name not in names}
