"""The parts that manifests name, on this node and in the repository."""
