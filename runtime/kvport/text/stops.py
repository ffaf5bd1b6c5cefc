"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Iterable


class StopFilter:
    """Lets text through up to the first stop string, holding back whatever may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        if self.stopped:
            return ""
        text = self._held + piece
        # The stop string that ends first wins, so the result does not depend on how the text was cut into pieces.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = self._first_open_match(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, now that no more text follows."""
        held, self._held = self._held, ""
        return held

    def _first_open_match(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
