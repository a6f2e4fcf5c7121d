from aenv_core.service import run_service
from aenv_gateway.server import serve

run_service("gateway", serve)
