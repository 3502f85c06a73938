"""One picture by which to check a built data set."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from robench.core.files import atomic

TILE, GAP, LABEL_WIDTH, HEADER_HEIGHT = 128, 4, 150, 26


def contact_sheet(rows: Mapping[str, Sequence[Image.Image]], columns: Sequence[str], path: Path) -> None:
    pitch = TILE + GAP
    sheet = Image.new("RGB", (LABEL_WIDTH + pitch * len(columns), HEADER_HEIGHT + pitch * len(rows)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for column, title in enumerate(columns):
        pen.text((LABEL_WIDTH + column * pitch + TILE / 2, HEADER_HEIGHT / 2), title, "black", font, anchor="mm")
    for row, (title, pictures) in enumerate(rows.items()):
        top = HEADER_HEIGHT + row * pitch
        pen.text((LABEL_WIDTH - 8, top + TILE / 2), title[:20], "black", font, anchor="rm")
        for column, picture in enumerate(pictures):
            sheet.paste(ImageOps.fit(picture, (TILE, TILE)), (LABEL_WIDTH + column * pitch, top))
    with atomic(path) as temporary:
        sheet.save(temporary, "PNG")
