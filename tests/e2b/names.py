"""Wildcard DNS for the local domain, which not every host's resolver gives `*.localhost`."""

import contextlib
import socketserver
import threading

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from aenv_core.tables import LOCAL_DOMAIN
from tests.framework.internet import resolv_conf

_ADDRESS = "127.0.0.99"


class _Names(socketserver.BaseRequestHandler):
    def handle(self):
        wire, server = self.request
        query = dns.message.from_wire(wire)
        reply = dns.message.make_response(query, recursion_available=True)
        [question] = query.question
        if not question.name.to_text().endswith(f".{LOCAL_DOMAIN}."):
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text(question.name, 60, "IN", "A", "127.0.0.1"))
        server.sendto(reply.to_wire(), self.client_address)


@contextlib.contextmanager
def wildcard_dns():
    """Within the test run's own namespaces."""
    with socketserver.UDPServer((_ADDRESS, 53), _Names) as server, resolv_conf(f"nameserver {_ADDRESS}\n"):
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
