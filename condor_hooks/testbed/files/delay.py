"""Relays a port to this host's sshd, delaying each direction. Not every kernel has netem.

usage: delay.py PORT MILLISECONDS
"""

import asyncio
import sys


async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    loop = asyncio.get_running_loop()
    flying: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(1000)

    async def deliver() -> None:
        while True:
            due, data = await flying.get()
            await asyncio.sleep(due - loop.time())
            if not data:
                return writer.close()
            writer.write(data)
            await writer.drain()

    delivery = asyncio.create_task(deliver())
    while data := await reader.read(1 << 20):
        await flying.put((loop.time() + delay, data))
    await flying.put((loop.time() + delay, b""))
    await delivery


async def main(port: int, delay: float) -> None:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", 22)
        await asyncio.gather(forward(reader, requests, delay), forward(answers, writer, delay))

    await (await asyncio.start_server(serve, "0.0.0.0", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), float(sys.argv[2]) / 1000))
