"""What the node serves and tells to other services: gRPC, the traffic tunnel, reports and gauges."""
