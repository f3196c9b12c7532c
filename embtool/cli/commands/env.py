from embtool.cli.declarations import Declaration, Section
from embtool.cli.output.replies import Reply, table
from embtool.cluster.roles import Cluster
from embtool.ops.env import env

DECLARATION = Declaration(Section.OTHER)


def command(cluster: Cluster | None = None) -> Reply:
    """Show versions, devices and the role in a cluster.

    embtool env --json
    """
    found = env(cluster)
    rows = [*found["versions"].items(), ("set format", str(found["set_format"]))]
    rows += [("device", f"{device['platform']} ({device['kind']})") for device in found["devices"]]
    place = found["cluster"] or {"role": "alone"}
    rows += [
        (key.replace("_", " "), str(value)) for key, value in place.items() if key != "is_chief"
    ]
    return Reply(found, table(("", ""), rows)[1:])
