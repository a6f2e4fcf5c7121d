# An event loop with timers, threads, child processes, signals, and bytes in flight on each kind of socket.
python3 -B - <<'END'
import asyncio, hashlib, os, random, signal, socket

async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()

async def stream(connect, seed):
    digest, chance = hashlib.sha256(), random.Random(seed)
    for _ in range(15):
        reader, writer = await connect()
        writer.write(chance.randbytes(300_000))
        writer.write_eof()
        await asyncio.sleep(0.1)
        digest.update(await reader.read())
        writer.close()
    return digest.hexdigest()

async def datagrams():
    loop, got = asyncio.get_running_loop(), []
    with socket.socket(type=socket.SOCK_DGRAM) as it:
        it.bind(("127.0.0.1", 0))
        it.setblocking(False)
        for number in range(100):
            it.sendto(bytes([number]), it.getsockname())
            got += await loop.sock_recv(it, 9)
            await asyncio.sleep(0.02)
    return got == list(range(100))

async def children():
    loop, signalled, codes = asyncio.get_running_loop(), asyncio.Queue(), []
    loop.add_signal_handler(signal.SIGUSR1, signalled.put_nowait, None)
    for number in range(15):
        child = await asyncio.create_subprocess_shell(f"sleep 0.1; kill -USR1 {os.getpid()}; exit {number}")
        await signalled.get()
        codes.append(await child.wait())
        await asyncio.to_thread(os.system, "true")
    return codes

async def main():
    async with await asyncio.start_server(echo, "127.0.0.1", 7000), await asyncio.start_unix_server(echo, "/tmp/echo"):
        tcp = stream(lambda: asyncio.open_connection("127.0.0.1", 7000), 1)
        unix = stream(lambda: asyncio.open_unix_connection("/tmp/echo"), 2)
        print(*await asyncio.gather(tcp, unix, datagrams(), children()), sep="\n")

asyncio.run(main())
END
think
