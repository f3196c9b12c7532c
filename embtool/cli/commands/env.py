from embtool.cli.replies import Reply, table
from embtool.ops.env import env


def command() -> Reply:
    """Show versions and devices.

    \b
      embtool env --json
    """
    found = env()
    rows = [*found["versions"].items(), ("set format", str(found["set_format"]))]
    rows += [("device", f"{device['platform']} ({device['kind']})") for device in found["devices"]]
    return Reply(found, table(("", ""), rows)[1:])
