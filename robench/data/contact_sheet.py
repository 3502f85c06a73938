"""The contact sheet of a built data set: a labelled grid of its images, for checking it by eye."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from robench.core.files import atomic
from robench.core.fonts import Font, cut_to_width, default_font, fallback_fonts

# All in pixels.
TILE = 128
GAP = 4
LABEL_WIDTH = 170
HEADER_HEIGHT = 26
FONT_SIZE = 13


def contact_sheet(rows: Mapping[str, Sequence[Image.Image]], columns: Sequence[str], path: Path) -> None:
    """Save a PNG with a row of images for each title in `rows`, under the headers `columns`."""
    pitch = TILE + GAP
    sheet = Image.new("RGB", (LABEL_WIDTH + pitch * len(columns), HEADER_HEIGHT + pitch * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    fonts = [default_font(), *fallback_fonts("".join([*rows, *columns]))]
    for column, title in enumerate(columns):
        _write(pen, title, fonts, LABEL_WIDTH + column * pitch, HEADER_HEIGHT - 2 * GAP)
    for row, (title, pictures) in enumerate(rows.items()):
        top = HEADER_HEIGHT + row * pitch
        _write(pen, cut_to_width(title, 20), fonts, 2 * GAP, top + TILE / 2)
        for column, picture in enumerate(pictures):
            sheet.paste(ImageOps.fit(picture, (TILE, TILE)), (LABEL_WIDTH + column * pitch, top))
    with atomic(path) as temporary:
        sheet.save(temporary, "PNG")


def _write(pen: ImageDraw.ImageDraw, text: str, fonts: Sequence[Font], left: float, baseline: float) -> None:
    """Draw each character in the first of `fonts` that has it. Pillow has no fallback of its own."""

    def font_file(character: str) -> Path:
        return next((font.path for font in fonts if character in font.characters), fonts[0].path)

    for file, characters in groupby(text, font_file):
        run = "".join(characters)
        font = ImageFont.truetype(file, FONT_SIZE)
        pen.text((left, baseline), run, "black", font, anchor="ls")
        left += font.getlength(run)
