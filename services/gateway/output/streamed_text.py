"""An answer's unread text, for parsers that are written as generators."""

from collections.abc import Callable, Collection, Generator

Steps = Generator[None, None, None]  # Each yield waits for more text.


class StreamedText:
    """Text that has arrived and has not been read. The generators yield until they have enough."""

    def __init__(self) -> None:
        self.unread = ""

    def take(self, length: int) -> str:
        taken = self.unread[:length]
        self.unread = self.unread[length:]
        return taken

    def starts_with(self, *marks: str) -> Generator[None, None, bool]:
        while not self.unread.startswith(marks):
            if not any(mark.startswith(self.unread) for mark in marks):
                return False
            yield
        return True

    def skip(self, mark: str) -> Steps:
        yield from self.starts_with(mark)
        self.take(len(mark))

    def read_until(
        self, marks: Collection[str], write: Callable[[str], object]
    ) -> Generator[None, None, str]:
        """Passes the text before the first mark to `write`, and takes and returns that mark.
        Text that may be the start of a mark stays unread until more has arrived."""
        while True:
            text = self.unread
            if found := [(text.find(mark), mark) for mark in marks if mark in text]:
                start, first = min(found)
                write(self.take(start))
                return self.take(len(first))
            held = (i for i in range(len(text)) if any(mark.startswith(text[i:]) for mark in marks))
            write(self.take(next(held, len(text))))
            yield
