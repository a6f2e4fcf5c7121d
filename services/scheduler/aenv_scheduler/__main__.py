from aenv_core.service import run_service
from aenv_scheduler.server import main

run_service("scheduler", main)
