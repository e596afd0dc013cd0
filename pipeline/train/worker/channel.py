"""A worker's channel to the driver: messages and progress go out, the request to stop comes in."""

from collections import deque
from collections.abc import Callable

from headrace.pipeline.train.messages import AttemptResult, EmergencyRequest, Message, WorkerFailed


class DriverChannel:
    """Nothing here blocks, and any thread may call it. A thread in `entry.py` does the sending."""

    def __init__(self) -> None:
        self.outbox: deque[Message] = deque()
        self.stop_requested = False
        self.stage, self.ticks = "start", 0
        self.request: EmergencyRequest | None = None
        self.on_request: Callable[[EmergencyRequest], None] | None = None

    def enter_stage(self, stage: str) -> None:
        """Tells the watchdog that the worker has got further, and what it does next."""
        self.stage, self.ticks = stage, self.ticks + 1

    def send(self, message: Message) -> None:
        self.outbox.append(message)

    def receive(self, request: EmergencyRequest | None) -> None:
        """The driver repeats a request until it has the next."""
        if request and request != self.request and self.on_request:
            self.request = request
            self.on_request(request)

    def fail(self, error: BaseException) -> None:
        self.send(WorkerFailed(AttemptResult.of_error(error)))

    def drain(self) -> list[Message]:
        return [self.outbox.popleft() for _ in range(len(self.outbox))]
