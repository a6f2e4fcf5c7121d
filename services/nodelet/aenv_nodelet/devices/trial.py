"""A program that takes one ublk device through its whole life, or exits with the reason why it cannot."""

import asyncio
import mmap
import os
import sys
from pathlib import Path

from aenv_core.errors import NoCapacity
from aenv_nodelet.devices import ublk_transport
from aenv_nodelet.devices.device import Device
from aenv_nodelet.linux import ublk
from overlaybd import Disk, Stack, WritableLayer

SIZE = 1 << 20


async def try_device(home: Path) -> str | None:
    if problem := ublk.problem():
        return problem
    ublk_transport.MAX_SPARES = 0
    transport = ublk_transport.UblkTransport(home)
    disk = Disk(Stack(), WritableLayer(home / "top", SIZE))
    disk.write(0, memoryview(data := os.urandom(mmap.PAGESIZE)))
    try:
        path = await transport.show(Device("trial", disk, [], True, lambda *_: None))
        await asyncio.to_thread(_copy_first_page, path)
    except NoCapacity as error:
        # The devices that fill the limit show that the driver works. They may be this node's own.
        return None if any(Path("/dev").glob("ublkb*")) else str(error)
    except FileNotFoundError as error:
        return (
            f"{error.filename} does not appear when its device is added: give this container the host's /dev"
        )
    except OSError as error:
        return f"a trial device failed: {error}"
    transport.withdraw(path)
    await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}))
    return None if disk.read(len(data), len(data)) == data else "a trial device gave wrong bytes"


def _copy_first_page(path: Path) -> None:
    with open(os.open(path, os.O_RDWR | os.O_DIRECT), "r+b", 0) as file, mmap.mmap(-1, mmap.PAGESIZE) as page:
        file.readinto(page)
        file.write(page)


def main(verb: str, home: str) -> None:
    if verb == "clear":
        ublk_transport.remove_leftovers(Path(home))
    else:
        sys.exit(asyncio.run(try_device(Path(home))))


if __name__ == "__main__":
    main(*sys.argv[1:])
