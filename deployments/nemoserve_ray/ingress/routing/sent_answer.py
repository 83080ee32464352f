"""What a client has had of its answer, which is all that another replica needs to go on with it."""

from array import array

from nemoserve.protocol.calls import Frame, ResponseHead, Resumption


class SentAnswer:
    def __init__(self) -> None:
        self.head: ResponseHead | None = None  # Set once the client has had anything.
        self.events = 0
        self._token_ids = array("i")
        self._output_sizes = array("i")
        self._ids: list[bytes] = []

    def add(self, frame: Frame) -> None:
        self.events += frame.events
        self._token_ids.extend(frame.token_ids)
        self._output_sizes.extend(frame.output_sizes)
        self._ids += frame.ids

    def resumption(self, head: ResponseHead) -> Resumption:
        return Resumption(list(self._token_ids), head.engine_identity, list(self._output_sizes), self.events, self._ids)
