"""A small HTTP load generator, in a closed loop or an open one."""

import asyncio
import random
import time
from collections.abc import Sequence
from itertools import cycle
from urllib.parse import urlsplit

_GIVE_UP_SECONDS = 60  # for the answers still due when the time is over


def generate_load(
    url: str,
    bodies: Sequence[bytes],
    *,
    connections: int,
    seconds: float,
    rate: float | None = None,
) -> tuple[list[float], int, float]:
    """POST the bodies in turn. Gives the latencies, the number of failures, and the time taken.

    Without `rate` the loop is closed: a connection sends when its last response comes. With it
    the loop is open: requests are due at Poisson times whatever the service does, and latency
    counts from when each was due, which avoids coordinated omission.
    """
    return asyncio.run(_generate(url, bodies, connections, seconds, rate))


async def _generate(
    url: str, bodies: Sequence[bytes], connections: int, seconds: float, rate: float | None
) -> tuple[list[float], int, float]:
    target = urlsplit(url)
    head = f"POST {target.path} HTTP/1.1\r\nhost: {target.netloc}\r\n".encode()
    head += b"content-type: application/json\r\n"
    requests = cycle([b"%scontent-length: %d\r\n\r\n%s" % (head, len(b), b) for b in bodies])
    streams = [
        await asyncio.open_connection(target.hostname, target.port) for _ in range(connections)
    ]
    latencies: list[float] = []
    due: asyncio.Queue[float | None] = asyncio.Queue()
    sent = 0
    start = time.perf_counter()

    async def schedule(rate: float) -> None:
        nonlocal sent
        gaps, moment = random.Random(0), start
        while moment < start + seconds:
            # A timer can be a millisecond late, which would count as latency: spin at the end.
            while (wait := moment - time.perf_counter()) > 0:
                await asyncio.sleep(max(wait - 0.002, 0))
            sent += 1
            due.put_nowait(moment)
            moment += gaps.expovariate(rate)
        for _ in streams:
            due.put_nowait(None)

    async def next_due() -> float | None:
        nonlocal sent
        if rate is not None:
            return await due.get()
        now = time.perf_counter()
        if now > start + seconds and sent:
            return None
        sent += 1
        return now

    async def call(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while (moment := await next_due()) is not None:
                writer.write(next(requests))
                answer = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(answer.partition(b"content-length:")[2].split()[0]))
                if answer.startswith(b"HTTP/1.1 200"):
                    latencies.append(time.perf_counter() - moment)
        except (OSError, asyncio.IncompleteReadError):
            pass  # counted below: sent, and not answered
        finally:
            writer.close()

    jobs = [call(*stream) for stream in streams]
    if rate is not None:
        jobs.append(schedule(rate))
    await asyncio.wait(map(asyncio.create_task, jobs), timeout=seconds + _GIVE_UP_SECONDS)
    return latencies, sent - len(latencies), time.perf_counter() - start
