"""Writes the Python stubs of the .proto files, or with --check says whether they are current."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONTAINER = ROOT / "services/nodelet/aenv_nodelet/runtimes/container"


def generate(source: Path, target: Path, *, grpc: bool) -> dict[Path, str]:
    plugins = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{source}"]
        command += [f"--plugin={plugins}/protoc-gen-{name}" for name in ("mypy", "mypy_grpc")]
        command += [f"--python_out={out}", f"--mypy_out=quiet:{out}"]
        command += [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet,only_async:{out}"] if grpc else []
        subprocess.run(command + sorted(map(str, source.rglob("*.proto"))), check=True)
        # protoc derives Python's package from the proto's, and has no option to change it.
        return {
            target / path.name: path.read_text().replace("from aenv.v1 import", "from aenv_core.v1 import")
            for path in Path(out).rglob("*_pb2*")
        }


def main() -> None:
    wanted = generate(ROOT / "protos", ROOT / "libs/aenv_core/v1", grpc=True)
    wanted |= generate(CONTAINER, CONTAINER, grpc=False)
    folders = {path.parent for path in wanted}
    present = {path: path.read_text() for folder in folders for path in folder.glob("*_pb2*")}
    if sys.argv[1:] == ["--check"]:
        if wanted != present:
            sys.exit("the stubs do not match the .proto files: run `make protos`")
        return
    for path in present.keys() - wanted.keys():
        path.unlink()
    for path, text in wanted.items():
        path.write_text(text)


if __name__ == "__main__":
    main()
