"""A `--spec` file in JSON, for checkpoints that do not say what their arrays are."""

import json
from typing import Any

from embtool.errors import BadInput
from embtool.storage.inputs import open_input
from embtool.storage.interface import Location
from embtool.storage.text import lines


def read_json(path: Location) -> Any:
    with open_input(path) as stream:
        text = "".join(lines(stream))
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise BadInput(f"{path}: its JSON is too large or too deeply nested.") from None
