"""HTTP/1.1 and the Connect protocol, on bare sockets."""
