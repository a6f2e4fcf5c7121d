import os
import socket
import subprocess
import sys
import time

import httpx
import pytest
from e2b import AuthenticationException, PtySize

from aenv_core import guest as core_constants
from aenv_envd import guest as envd_constants
from tests.envd.guest import IMAGE
from tests.framework.waiting import until

ECHO_SERVER = """
import socket, sys
listener = socket.create_server((sys.argv[1], int(sys.argv[2])), family=getattr(socket, sys.argv[3]))
print(flush=True)
peer, _ = listener.accept()
peer.sendall(peer.makefile("rb").read()[::-1])
"""


def test_envd_repeats_the_cores_constants():
    names = [name for name in vars(envd_constants) if name.isupper()]
    assert names
    assert all(getattr(envd_constants, name) == getattr(core_constants, name) for name in names)


def test_envd_refuses_to_run_as_an_ordinary_process():
    result = subprocess.run([sys.executable, "-m", "aenv_envd"], capture_output=True, text=True, timeout=60)
    assert (result.returncode, "must be process 1" in result.stderr) == (1, True)


def test_the_token_is_the_last_one_that_init_gave(boot):
    guest = boot()
    assert guest.sandbox().is_running()
    with pytest.raises(AuthenticationException, match="not been initialised"):
        guest.sandbox(token=None).commands.run("true")
    guest.init()
    guest.init(accessToken="childs", sandboxID="child", restored=True)
    assert guest.sandbox("childs").commands.run("echo $E2B_SANDBOX_ID").stdout == "child\n"
    for sandbox in (guest.sandbox(), guest.sandbox(token=None)):
        for call in (sandbox.commands.run, sandbox.files.read, sandbox.files.list):
            with pytest.raises(AuthenticationException):
                call("/etc/passwd")
    assert [httpx.get(guest.url + path).status_code for path in ("/envs", "/metrics")] == [401, 401]
    guest.init(accessToken="")
    assert httpx.get(f"{guest.url}/envs").json()["E2B_TEMPLATE_ID"] == "tpl"


def test_only_the_router_reaches_the_control_routes(guest, http):
    with pytest.raises(httpx.TransportError):
        http.get(f"http://{guest.address}:{core_constants.CONTROL_PORT}/logs")
    assert http.post("/init", json={"accessToken": "mine"}).status_code == 404


def test_a_bad_init_changes_nothing(guest, sandbox):
    status, body = guest.control("POST", "/init", {"accessToken": "other", "entropy": "xyz"})
    assert (status, body["message"]) == (400, "entropy must be hexadecimal")
    assert sandbox.files.exists("/")


def test_the_first_init_makes_the_image_a_machine(boot):
    image = IMAGE | {
        "etc/hosts": "192.0.2.1 db",
        "etc/skel/.profile": "export SKEL=yes",
        "etc/shadow": "root:*:::::::",
    }
    guest = boot(image=image)
    (guest.root / "etc/resolv.conf").symlink_to("../run/systemd/gone")
    sandbox = guest.init(workdir="/app/src").sandbox()
    script = "echo $(id -un) $PWD $(stat -c %U . ~) $(uname -n) $SKEL; getent hosts sandbox db localhost"
    first_line, *hosts = sandbox.commands.run(script).stdout.splitlines()
    assert first_line == "user /app/src user user sandbox yes"
    assert [line.split()[1] for line in hosts] == ["sandbox", "db", "localhost"]
    assert sandbox.files.read("/etc/resolv.conf") == f"nameserver {core_constants.ROUTER_ADDRESS}\n"
    assert sandbox.files.read("/etc/shadow") == "root:*:::::::\nuser:*:::::::\n"
    assert "NOPASSWD" in sandbox.files.read("/etc/sudoers.d/aenv")

    sandbox.files.write("/etc/resolv.conf", "the user's own")
    guest.init(user="builder:crew", workdir="out", restored=True)
    assert guest.sandbox().commands.run("echo $(id -un) $(id -gn) $PWD").stdout == "builder crew /out\n"
    assert guest.sandbox().files.read("/etc/resolv.conf") == "the user's own"


def test_an_odd_image_still_runs(boot):
    # /etc is a file, and there is no bash.
    guest = boot(image={"etc": ""}, folders=("lib", "lib64"))
    (guest.root / "bin").mkdir()
    (guest.root / "bin/sh").symlink_to("/usr/bin/dash")
    sandbox = guest.init(user="").sandbox()
    assert sandbox.commands.run("echo $USER $PWD").stdout == "root /root\n"
    assert sandbox.files.write("note", "x").path == "/root/note"
    warnings = [entry["message"] for entry in guest.control("GET", "/logs")[1] if entry["level"] == "warn"]
    assert any("cannot write /etc/resolv.conf" in warning for warning in warnings)


def test_accounts_are_read_despite_a_bom_crlf_and_broken_lines(boot):
    passwd = "\ufeffdev:x:1500:1500::/tmp:/bin/sh\r\nbroken\r\n+::::::\r\nbad:x:1:one\r\n"
    sandbox = boot(image={"etc/passwd": passwd, "etc/group": "ops:x:7:dev\r\n"}).init(user="dev").sandbox()
    assert sandbox.commands.run("echo $(id -G) $HOME").stdout == "1500 7 /tmp\n"
    # Older SDKs name this user in every call.
    assert sandbox.commands.run("echo $HOME", user="user").stdout == "/home/user\n"


def test_path_survives_the_login_shell_and_the_later_variable_wins(boot):
    sandbox = boot().init(env={"PATH": "/opt/x:/usr/bin:/bin", "A": "sandbox", "B": "sandbox"}).sandbox()
    result = sandbox.commands.run("echo $PATH $A $B $(env | grep -c AENV)", envs={"B": "it's $command"})
    assert result.stdout == "/opt/x:/usr/bin:/bin sandbox it's $command 0\n"
    assert sandbox.commands.run("echo $PATH", envs={"PATH": "/own:/bin"}).stdout == "/own:/bin\n"
    sandbox.files.write("~/.profile", "PATH=/conda:$PATH")
    terminal, screen = sandbox.pty.create(PtySize(rows=24, cols=80)), bytearray()
    sandbox.pty.send_stdin(terminal.pid, b"echo =$PATH=; exit\n")
    terminal.wait(on_pty=screen.extend)
    assert b"=/conda:/opt/x:/usr/bin:/bin=" in screen


def test_clock_and_sync_succeed_where_the_clock_is_the_hosts(guest):
    assert guest.control("POST", "/clock", {"timeNs": time.time_ns()}) == (204, None)
    assert guest.control("POST", "/sync") == (204, None)


def test_logs_are_paged_by_time(guest, sandbox):
    last = guest.control("GET", "/logs")[1][-1]["timeNs"]
    sandbox.commands.run(": " + "x" * 9000)
    started, ended = (entry["message"] for entry in guest.control("GET", f"/logs?since={last}")[1])
    assert ("started as user" in started, len(started), "exit status 0" in ended) == (True, 400, True)


@pytest.mark.parametrize(
    ("address", "port", "family"), [("127.0.0.1", 8001, "AF_INET"), ("::1", 8002, "AF_INET6")]
)
def test_a_tunnel_reaches_the_loopback_and_passes_a_half_close(guest, sandbox, address, port, family):
    python = os.path.realpath(sys.executable)
    sandbox.files.write("echo.py", ECHO_SERVER)
    next(iter(sandbox.commands.run(f"{python} -IS echo.py {address} {port} {family}", background=True)))
    sockets, data = guest.descriptors("socket"), bytes(range(256)) * 8000
    with guest.connect_control() as tunnel:
        tunnel.sendall(b"CONNECT %d HTTP/1.1\r\n\r\n" % port + data)
        tunnel.shutdown(socket.SHUT_WR)
        assert tunnel.makefile("rb").read() == b"HTTP/1.1 200 OK\r\n\r\n" + data[::-1]
    until(lambda: guest.descriptors("socket") <= sockets, "both ends are closed")


def test_a_tunnel_to_a_closed_port_is_a_502(guest):
    assert guest.control("CONNECT", "8003") == (502, {"code": 502, "message": "nothing listens on port 8003"})
