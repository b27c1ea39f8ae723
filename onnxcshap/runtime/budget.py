"""How the memory limit is shared between the references' records, blocks of records, and tiles."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Budget:
    """In bytes. One sample and one reference always get their room, even past the limit."""

    limit: int
    record: int
    held: int = 0  # by the weights and the background
    example: int = 0  # the working memory of one example in a tile
    references: int = 0  # whose records are worth keeping between calls

    @property
    def _room(self) -> int:
        return max(self.limit - self.held, self.limit // 2)

    @property
    def kept(self) -> int:
        """How many references keep their records. The others run again for each block."""
        room = self._room
        if self.references * self.record <= min(room * 3 // 4, room - self.record - self.example):
            return self.references
        # Keeping only some gains much less, so it gets less.
        spare = min(room * 2 // 5, room - 2 * self.record - self.example)
        return max(0, spare // self.record)

    @property
    def _working(self) -> int:
        return min(self._room - self.kept * self.record, self._room // 2)

    @property
    def block(self) -> int:
        """How many records a block of samples, or of references that are not kept, may have."""
        return max(1, self._working // 4 // self.record)

    @property
    def tiles(self) -> int:
        """For all threads' tiles together."""
        blocks = 1 + (self.kept < self.references)
        return min(self._working // 2, self._working - blocks * self.record)

    def shrink(self) -> bool:
        """Halves the limit, unless the least is being used already."""
        if not self.kept and self.block == 1 and self.tiles < 2 * self.example:
            return False
        self.limit //= 2
        return True
