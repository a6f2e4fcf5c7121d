"""Writes the Python stubs for protos/ into aenv_core.v1, or with --check says whether they are current."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "libs/aenv_core/v1"


def generate() -> dict[str, str]:
    plugins = Path(sys.executable).parent
    protos = sorted(str(path) for path in (ROOT / "protos").rglob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}"]
        command += [f"--plugin={plugins}/protoc-gen-{name}" for name in ("mypy", "mypy_grpc")]
        command += [f"--python_out={out}", f"--grpc_python_out={out}"]
        command += [f"--mypy_out=quiet:{out}", f"--mypy_grpc_out=quiet,only_async:{out}"]
        subprocess.run(command + protos, check=True)
        # protoc derives Python's package from the proto's, and has no option to change it.
        return {
            path.name: path.read_text().replace("from aenv.v1 import", "from aenv_core.v1 import")
            for path in Path(out, "aenv/v1").iterdir()
        }


def main() -> None:
    wanted = generate()
    present = {path.name: path.read_text() for path in TARGET.glob("*_pb2*")}
    if sys.argv[1:] == ["--check"]:
        if wanted != present:
            sys.exit("the stubs do not match protos/: run `make protos`")
        return
    for name in present.keys() - wanted.keys():
        (TARGET / name).unlink()
    for name, text in wanted.items():
        (TARGET / name).write_text(text)


if __name__ == "__main__":
    main()
