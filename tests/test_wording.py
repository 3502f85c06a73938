"""Suggested spellings, and names in scripts that the default font lacks."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image

from robench.core import fonts
from robench.core.condition import ATTACK_SUITE, CORRUPTION_SUITE
from robench.core.errors import unknown
from robench.core.terminal import start_of
from robench.data.build import contact_sheet
from robench.reporting.figure import Chart, new_figure, styled

NAMES = [*ATTACK_SUITE, *CORRUPTION_SUITE, "deit-s", "deit-t", "deit-b"]


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("pdg", "'pgd'?"),
        ("Motion-Blurr", "'motion_blur'?"),
        ("jpeg", "'jpeg_compression'?"),
        *((name, None) for name in ("fab", "deepfool", "speckle_noise", "frog_eyes", "deit-x", "")),
    ],
)
def test_a_spelling_is_suggested_only_when_it_is_close(typed, hint):
    assert (f"Did you mean {hint}" if hint else "Choose from:") in str(unknown("name", typed, NAMES))


def write_font(path, characters):
    """A font in which each of the characters is a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in ((0, 1000), (1000, 1000), (1000, 0)):
        pen.lineTo(corner)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "square"))
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=1000, descent=0)
    builder.setupNameTable({"familyName": "Squares", "styleName": "Regular", "psName": "Squares"})
    builder.setupOS2(usWeightClass=400)
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.fixture
def install(monkeypatch):
    def only(*paths):
        monkeypatch.setattr(fonts.font_manager, "findSystemFonts", lambda: paths)
        fonts._installed_fonts.cache_clear()
        fonts._fonts_with.cache_clear()

    yield only
    only()


def chart_with(name):
    with styled():
        figure, (axes,) = new_figure("", 1)
        axes.plot([name], [0], alpha=0)
    chart = Chart("name", "", figure, pd.DataFrame())
    assert chart.render("pdf").startswith(b"%PDF")
    return Image.open(io.BytesIO(chart.render("png")))


def sheet_with(name):
    contact_sheet({name: []}, [], Path("sheet.png"))
    return Image.open("sheet.png")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draw", [chart_with, sheet_with])
def test_chinese_is_drawn_in_an_installed_font_or_else_the_remedy_is_named(draw, install, tmp_path, caplog):
    def has_filled_square():
        is_black = np.asarray(draw("a 猫").convert("L")) < 30
        return np.lib.stride_tricks.sliding_window_view(is_black, (10, 10)).all(axis=(2, 3)).any()

    install(write_font(tmp_path / "dog.ttf", "犬"))
    assert not has_filled_square()
    assert caplog.text.count("No installed font has the characters 猫") == 1 and "fonts-noto-cjk" in caplog.text
    caplog.clear()
    install(write_font(tmp_path / "cat.ttf", "猫"))
    assert has_filled_square() and not caplog.text


def test_wide_characters_count_double_when_a_name_is_cut():
    assert [start_of(name, 5) for name in ("tabby cat", "虎斑猫です", "猫")] == ["tabby", "虎斑", "猫"]
