"""What SWE-bench, SWE-smith and R2E-Gym do with docker-py."""

import io
import os
import socket
import tarfile

import docker

# An image's first container waits for a boot, which takes over the usual minute on the emulated host.
client, name = docker.from_env(timeout=600), os.environ["IMAGE"]


def fails(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except docker.errors.APIError as error:
        print(type(error).__name__, error.status_code, error.explanation)
    except docker.errors.ContainerError as error:
        print(error.exit_status, error.stderr)
    else:
        raise AssertionError("it did not fail")


def tar_of(path, data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        (info := tarfile.TarInfo(path)).size = len(data)
        tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


print(client.ping(), client.info()["OSType"], client.images.pull(name).tags)
fails(client.images.get, "sweb.eval.x86_64.missing:latest")
fails(client.containers.get, "missing")
dockerfile = f"FROM {name}\nWORKDIR /testbed\nRUN echo base >file".encode()
image, _ = client.images.build(
    fileobj=io.BytesIO(dockerfile), tag="sweb.eval.x86_64.one", platform="linux/x86_64"
)
try:
    client.images.build(fileobj=io.BytesIO(dockerfile + b"; false"), forcerm=True)
except docker.errors.BuildError:
    print("a failed build is a BuildError")

options = {"name": "sweb.eval.one", "user": "root", "cap_add": ["SYS_ADMIN"], "mem_limit": "1g"}
box = client.containers.create(image.tags[0], "tail -f /dev/null", detach=True, **options)
fails(client.containers.create, image.id, "true", name=box.name)
fails(box.exec_run, "true")
box.start()
print(box.put_archive("/testbed", tar_of("patch.diff", b"patch\n")))
fails(box.put_archive, "/missing", tar_of("a", b""))
print(box.exec_run("cat file patch.diff"))
print(box.exec_run(["sh", "-c", "echo $A; pwd >&2; exit 2"], environment={"A": "b"}, workdir="/", demux=True))
print({box.exec_run("echo first bytes").output for _ in range(30)})

made = client.api.exec_create(box.id, ["sh", "-c", "seq 50000; exit 3"])["Id"]
print(len(b"".join(client.api.exec_start(made, stream=True))))
print({key: client.api.exec_inspect(made)[key] for key in ("Running", "ExitCode")})
fails(client.api.exec_inspect, "missing")
wire = box.exec_run("tr a-z A-Z", stdin=True, socket=True).output
wire._sock.sendall(b"quiet\n")
wire._sock.shutdown(socket.SHUT_WR)
print(wire.read())

pieces, facts = box.get_archive("/testbed/patch.diff")
with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as tar:
    print(facts["name"], facts["size"], facts["mode"], tar.getnames())
fails(box.get_archive, "/missing")
print([(it.name, it.status, it.image.tags) for it in client.containers.list(filters={"name": "sweb"})])
box.stop(timeout=1)
print(box.wait()["StatusCode"])
box.remove()
fails(box.reload)

shell = client.containers.run(image.id, "/bin/sh", detach=True, tty=True, stdin_open=True)
print(shell.exec_run("echo alive"))
shell.reload()
print(shell.status, shell.attrs["Config"]["Cmd"], shell.attrs["Config"]["WorkingDir"])
shell.remove(force=True)

print(client.containers.run(name, "echo ran", remove=True))
fails(client.containers.run, name, ["sh", "-c", "echo why >&2; exit 4"], remove=True)
talker = client.containers.run(name, ["sh", "-c", "echo a; sleep 0.3; printf b"], detach=True)
print(list(talker.logs(stream=True, follow=True)), talker.wait()["StatusCode"])
client.images.remove(image.id, force=True)
