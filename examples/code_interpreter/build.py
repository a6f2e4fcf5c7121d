"""Build the template that the package `e2b-code-interpreter` starts by default.

Needs only the `e2b` package, and the variables that `aenv env` prints. Then:

    from e2b_code_interpreter import Sandbox
    print(Sandbox.create().run_code("6 * 7").text)
"""

from pathlib import Path

from e2b import Template, default_build_logger, wait_for_url
from e2b.template.main import TemplateFinal

NAME = "code-interpreter-v1"
HOME = "/opt/code-interpreter"


def template(base: str = "base") -> TemplateFinal:
    """`base` needs Python and pip, and may set pip's variables to name a mirror."""
    return (
        Template(file_context_path=Path(__file__).parent)
        .from_template(base)
        .set_user("root")
        .copy("requirements.txt", f"{HOME}/")
        .run_cmd(f"pip install --no-cache-dir --requirement {HOME}/requirements.txt")
        .copy(["kernel.py", "server.py"], f"{HOME}/")
        .set_user("user")
        .set_start_cmd(
            f"sudo --preserve-env python {HOME}/server.py", wait_for_url("http://localhost:49999/health")
        )
    )


if __name__ == "__main__":
    Template.build(template(), NAME, memory_mb=1024, on_build_logs=default_build_logger())
