"""`aenv up`, `down`, `env`, `authority` and `status`."""

import contextlib
import json
import shlex
import signal
import time
from typing import Annotated, Literal

import typer

from aenv_cli.root import become_root
from aenv_cli.setup.commands import Output
from aenv_core.errors import AenvError

Runtime = Literal["auto", "firecracker", "container"]


def up(
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once a sandbox can be created.")
    ] = False,
    nodes: Annotated[int, typer.Option(min=0, max=16, help="How many nodelets to run.")] = 1,
    runtime: Annotated[Runtime | None, typer.Option(help="By default, the setting node.runtime.")] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The gateway's; by default 8080.")
    ] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Serve HTTPS, with a CA made for this home.")] = False,
) -> None:
    """Start a local cluster under AENV_HOME, and restart any service of it that dies."""
    become_root()
    import asyncio

    from aenv_cli import forwarding
    from aenv_cli.cluster import control
    from aenv_cli.cluster.plan import plan
    from aenv_core import credentials, rpc
    from aenv_core.assets import Assets
    from aenv_core.config import load_settings

    settings = load_settings()
    rpc.secure(settings.tls)
    assets = Assets.load(settings.cache)
    settings.home.mkdir(parents=True, exist_ok=True, mode=0o700)
    credentials.api_key(settings)
    held = control.claim(settings)
    state = plan(settings, nodes=nodes, runtime=runtime, port=port, tls=tls)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        for change in forwarding.enable(settings) if nodes else []:
            typer.echo(change)
        state = control.launch(settings, state, held)
        ready = asyncio.run(control.make_ready(settings, state, assets))
    except BaseException:
        with contextlib.suppress(AenvError):
            control.stop(settings, force=False)
        forwarding.undo(settings)
        raise

    for name, version in {(node.info.runtime.name, node.info.runtime.version) for node in ready}:
        if name == "container":
            typer.echo(
                "Runtime: container. Sandboxes share this host's kernel, so run no code that you distrust; "
                "`aenv doctor` says what Firecracker needs."
            )
        else:
            typer.echo(f"Runtime: Firecracker {version}.")
    typer.echo(f'aenv is at {state.url}. Point the E2B SDK to it with: eval "$(aenv env)"')
    typer.echo(f"The dashboard is at {state.url}/ui/, and `aenv env` prints its key.")
    if not detach:
        with contextlib.suppress(KeyboardInterrupt):
            while state.supervisor and state.supervisor.alive:
                time.sleep(0.2)
            return
        control.stop(settings, force=False)


def down(
    force: Annotated[bool, typer.Option("--force", help="End the sandboxes that cannot be paused.")] = False,
) -> None:
    """Pause every sandbox and stop the local cluster. The next `aenv up` finds them again."""
    become_root()
    from aenv_cli.cluster import control
    from aenv_core.config import load_settings

    settings = load_settings()
    stopped = control.stop(settings, force=force)
    typer.echo("The cluster has stopped." if stopped else f"No cluster is running under {settings.home}.")


def env() -> None:
    """Print the variables that point the E2B SDKs to the local cluster."""
    from aenv_cli.cluster.state import State
    from aenv_core import credentials
    from aenv_core.config import load_settings

    settings = load_settings()
    state = State.running(settings.home)
    key = credentials.api_key(settings)
    variables = {"E2B_API_URL": state.url, "E2B_SANDBOX_URL": state.url, "E2B_API_KEY": key}
    # Over HTTP/1.1 each request holds a connection, and the SDKs silently queue what exceeds their pools.
    # Behind creates that wait for room, that could be the kill that would make it.
    pools = ("MAX_CONNECTIONS", "ENVD_RPC_CONNECTIONS", "API_CONNECTIONS", "API_INFLIGHT_REQUESTS")
    variables |= {f"E2B_{pool}": "4096" for pool in pools}
    for name, value in (variables | state.trust).items():
        typer.echo(f"export {name}={shlex.quote(value)}")


def authority() -> None:
    """Print the certificate that a gRPC client on another host must trust."""
    from aenv_core import cluster_tls, credentials
    from aenv_core.config import load_settings

    settings = load_settings()
    if own := settings.tls.authority or settings.tls.certificate:
        raise AenvError(f"this cluster has a certificate of your own: trust {own}")
    token = credentials.cluster_token(settings, create=False)
    typer.echo(cluster_tls.identity(token).authority, nl=False)


def status(output: Annotated[Output, typer.Option(help="How to print the services.")] = "text") -> None:
    """List the local cluster's services."""
    from aenv_cli.cluster.state import State
    from aenv_core.config import load_settings

    services = [
        {"name": service.name, "pid": service.process and service.process.pid, "address": service.address}
        | {"metrics": service.variables["AENV_METRICS_LISTEN"]}
        for service in State.running(load_settings().home).services
    ]
    if output == "json":
        typer.echo(json.dumps({"services": services}))
        return
    width = max(len(str(service["name"])) for service in services)
    typer.echo(f"{'NAME':{width}}  {'PID':>10}  {'ADDRESS':21}  METRICS")
    for service in services:
        pid = service["pid"] or "restarting"
        typer.echo(f"{service['name']:{width}}  {pid:>10}  {service['address']:21}  {service['metrics']}")
