"""The progress bar."""

from tqdm.auto import tqdm


class Progress(tqdm):
    """A bar that makes room for work that was not planned."""

    total: int

    def advance(self, count: int) -> None:
        """Add `count` draws."""
        self.total = max(self.total, self.n + count)
        self.update(count)
