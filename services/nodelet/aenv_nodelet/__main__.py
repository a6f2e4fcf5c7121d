from aenv_core.service import run_service
from aenv_nodelet.node import run_node

run_service("nodelet", run_node)
