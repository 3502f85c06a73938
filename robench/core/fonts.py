"""Finding installed fonts for characters that matplotlib's own font lacks, such as Chinese and Japanese."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from robench.core.errors import some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Font:
    path: Path
    family: str
    characters: frozenset[str]
    """Those that it has a glyph for."""


@cache
def default_font() -> Font:
    """DejaVu Sans, which comes with matplotlib. It covers Latin, Greek and Cyrillic, among others."""
    path = Path(mpl.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    face = FT2Font(str(path))
    return Font(path, face.family_name, frozenset(map(chr, face.get_charmap())))


def fallback_fonts(text: str) -> tuple[Font, ...]:
    """Installed fonts that together have the characters of `text` which the default font lacks.

    If no font has some of them, a warning says so once, and how to fix it.
    """
    return _fonts_with(frozenset(filter(str.isprintable, text)) - default_font().characters)


@cache
def _fonts_with(missing: frozenset[str]) -> tuple[Font, ...]:
    chosen = []
    while missing:
        best = max(_installed_fonts(), key=lambda font: len(font.characters & missing), default=None)
        if best is None or not best.characters & missing:
            log.warning(
                "No installed font has the characters %s, so pictures show boxes in their place. Install one that "
                "does, and repeat the command. For Chinese, Japanese and Korean on Debian or Ubuntu: "
                "apt install fonts-noto-cjk",
                some(sorted(missing), limit=6),
            )
            break
        chosen.append(best)
        missing -= best.characters
    return tuple(chosen)


@cache
def _installed_fonts() -> list[Font]:
    """The system's outline fonts, with regular sans-serif ones first.

    The folders are searched, because matplotlib's cached list does not have a font that was just installed.
    """
    ranked = []
    for path in font_manager.findSystemFonts():
        try:
            face = FT2Font(path)
        except (OSError, RuntimeError) as error:
            log.debug("Cannot read the font %s: %s", path, error)
            continue
        # A "last resort" font claims every character, and draws a box for each.
        if face.scalable and "lastresort" not in face.family_name.lower().replace(" ", ""):
            is_regular = face.style_name.lower() in ("regular", "book", "normal")
            is_sans = any(word in face.family_name.lower() for word in ("sans", "gothic", "hei"))
            font = Font(Path(path), face.family_name, frozenset(map(chr, face.get_charmap())))
            ranked.append(((not is_regular, not is_sans, path), font))
    return [font for _, font in sorted(ranked, key=lambda pair: pair[0])]
