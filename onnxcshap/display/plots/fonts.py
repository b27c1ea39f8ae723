"""Finds installed fonts for the characters that matplotlib's own lacks, such as CJK."""

import contextlib
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


def add_fallbacks(figure: Figure) -> None:
    usual = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    for text in figure.findobj(Text):
        lacking = {c for c in text.get_text() if not (c.isascii() or usual.get_char_index(ord(c)))}
        if families := [family for c in sorted(lacking) if (family := _family_with(c))]:
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
            text.set_fontweight("normal")  # most such fonts have no bold face


_found: list[str] = []  # tried first, so that one name is set in one font


@cache
def _family_with(character: str) -> str | None:
    for path in [*_found, *_installed()]:
        with contextlib.suppress(OSError, RuntimeError):  # a damaged font, or one of bitmaps
            if (font := font_manager.get_font(path)).get_char_index(ord(character)):
                if path not in _found:
                    font_manager.fontManager.addfont(path)  # its list may predate the font
                    _found.append(path)
                return font.family_name
    return None


@cache
def _installed() -> list[str]:
    """Upright, regular sans-serif faces come first."""

    def rank(path: str) -> tuple[bool, bool, str]:
        return "sans" not in path.lower(), "regular" not in path.lower(), path

    return sorted(font_manager.findSystemFonts(), key=rank)
