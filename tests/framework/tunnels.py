"""A node's traffic tunnel, dialled as a gateway dials it."""

import socket

from aenv_core import cluster_tls
from aenv_core.settings_types import Address
from tests.framework.sandboxes import PATIENCE


def dial_node(cluster, traffic_address):
    address = Address.parse(traffic_address)
    connection = socket.create_connection(address, timeout=PATIENCE)
    if address.host == "127.0.0.1":
        return connection
    return cluster_tls.client_context(cluster.token).wrap_socket(connection, server_hostname=cluster_tls.NAME)
