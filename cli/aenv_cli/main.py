"""The `aenv` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys

import typer

from aenv_cli import store
from aenv_cli.bench.command import bench
from aenv_cli.client.output import note
from aenv_cli.cluster import commands as cluster
from aenv_cli.root import as_root
from aenv_cli.serve import serve
from aenv_cli.setup.commands import doctor, setup
from aenv_cli.verbs import history, inside, networks, nodes, sandboxes, templates
from aenv_cli.verbs.auth import auth
from aenv_cli.verbs.docker import docker
from aenv_cli.verbs.top import top
from aenv_core.errors import AenvError

app = typer.Typer(
    help="Sandboxes for agentic RL that pause, snapshot and fork, behind the E2B API.",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)
for command in (
    as_root(setup),
    as_root(doctor),
    cluster.up,
    cluster.down,
    cluster.env,
    cluster.authority,
    cluster.status,
    serve,
    bench,
    auth,
    templates.pull,
    templates.build,
    sandboxes.start,
    inside.connect,
    inside.exec_,
    inside.upload,
    inside.download,
    sandboxes.list_,
    history.logs,
    history.history,
    history.diff,
    history.events,
    top,
    sandboxes.pause,
    sandboxes.resume,
    sandboxes.timeout,
    sandboxes.fork,
    sandboxes.rollback,
    sandboxes.tree,
    sandboxes.delete,
    docker,
):
    # What follows the first argument of these is the command's, options included.
    parsing = {"allow_interspersed_args": command not in (inside.exec_, docker)}
    app.command(command.__name__.rstrip("_"), context_settings=parsing)(command)
app.command("cn", hidden=True)(inside.connect)
app.command("ls", hidden=True)(sandboxes.list_)
app.command("rm", hidden=True)(sandboxes.delete)
app.add_typer(templates.app, name="template")
app.add_typer(templates.app, name="templates", hidden=True)
app.add_typer(templates.snapshots, name="snapshot")
app.add_typer(templates.snapshots, name="snap", hidden=True)
app.add_typer(networks.app, name="network")
app.add_typer(nodes.app, name="node")
app.add_typer(store.app, name="store")


def main() -> None:
    try:
        code = app(sys.argv[1:] or ["--help"], prog_name="aenv", standalone_mode=False)
        sys.stdout.flush()
    except typer.Abort:
        code = 130
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        problem = " ".join(error.format_message().split()).rstrip(".")
        note(f"{problem} (see `{context.command_path if context else 'aenv'} --help`)")
        code = error.exit_code
    except BrokenPipeError:
        os._exit(1)  # Python's own exit would try the flush again, and complain
    except OSError as error:
        note(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        code = 1
    except AenvError as error:
        # Only set-up's errors have more than one line: they quote a program's last words.
        for line in str(error).split("\n") if sys.argv[1:2] in (["setup"], ["up"]) else [str(error)]:
            note(line)
        code = 1
    sys.exit(code)
