"""Gets Harbor, and the wheels for the code interpreter's template: `python -m tests.builds.prepare`.

Harbor needs a newer Python than aenv does. One of the guests' release serves both purposes.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from aenv_cli.setup import interpreter
from aenv_core.config import load_settings
from tests.framework import conda

HARBOR = "0.26.0"
ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
REQUIREMENTS = EXAMPLES / "code_interpreter" / "requirements.txt"

_CACHE = load_settings().cache
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_PACKAGES = [
    *_PROJECT["dependencies"],
    *_PROJECT["optional-dependencies"]["harbor"],
    f"harbor[e2b]=={HARBOR}",
]
_RECIPE = [REQUIREMENTS.read_text(), interpreter.piece(_CACHE).folder.name, _PACKAGES]
_KEY = hashlib.sha256(repr(_RECIPE).encode()).hexdigest()
FOLDER = _CACHE / "tests" / f"harbor-{HARBOR}-{_KEY[:12]}"
WHEELS = FOLDER / "wheels"
# The folder was moved after pip had written the script's first line.
HARBOR_COMMAND = [FOLDER / "bin" / "python", FOLDER / "bin" / "harbor"]
# Harbor's Python has what `aenv[harbor]` depends on, and finds aenv itself in the checkout.
PYTHONPATH = ":".join(str(ROOT / folder) for folder in ("sdk", "cli", "libs", "tests/builds"))


def main():
    print(f"Installing {FOLDER}", flush=True)
    FOLDER.parent.mkdir(parents=True, exist_ok=True)
    release = interpreter.modules_of(interpreter.piece(_CACHE).folder).name.removeprefix("python")
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        conda.install(f"python={release}", draft := Path(scratch, "prefix"), Path(scratch))
        python = draft / "bin" / "python"
        uv = [shutil.which("uv", path=Path(sys.executable).parent), "pip", "install", "--quiet"]
        subprocess.run([*uv, "--python", python, "pip", *_PACKAGES], check=True)
        download = [python, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        subprocess.run([*download, "--dest", draft / WHEELS.name, "-r", REQUIREMENTS], check=True)
        draft.rename(FOLDER)


if __name__ == "__main__" and not FOLDER.exists():
    main()
