from aenv_core.service import run_service
from aenv_store.server import main

run_service("store", main)
