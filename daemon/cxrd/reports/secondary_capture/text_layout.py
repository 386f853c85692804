"""Layout of paragraphs in a column. A character that cannot be drawn and a truncated paragraph are both marked."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import distribution
from typing import NamedTuple, Self

from PIL.ImageDraw import ImageDraw
from PIL.ImageFont import FreeTypeFont, Layout

_LINE_SPACING = 1.32
_BAR_WIDTH, _BAR_GAP = 5, 16
_NONCHARACTER = "\uffff"  # has no glyph, so it is drawn as the font's missing-glyph box


@cache
def load_font(size: int, *, bold: bool = False) -> FreeTypeFont:
    """Load Matplotlib's DejaVu Sans without importing Matplotlib. The basic layout engine is machine-independent."""
    filename = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    path = distribution("matplotlib").locate_file(f"matplotlib/mpl-data/fonts/ttf/{filename}")
    return FreeTypeFont(str(path), size, layout_engine=Layout.BASIC)


@dataclass(frozen=True)
class TextStyle:
    """A paragraph's style. `scale` and `space_above` are multiples of the column's font size."""

    grey_level: int
    scale: float = 1
    space_above: float = 0.4
    bold: bool = False
    has_left_bar: bool = False

    @property
    def indent(self) -> int:
        return _BAR_WIDTH + _BAR_GAP if self.has_left_bar else 0

    def get_font(self, column_font_size: int) -> FreeTypeFont:
        return load_font(round(column_font_size * self.scale), bold=self.bold)


class Paragraph(NamedTuple):
    style: TextStyle
    text: str


class WrappedParagraph(NamedTuple):
    style: TextStyle
    lines: Sequence[str]


@dataclass(frozen=True)
class TextColumn:
    font_size: int
    paragraphs: Sequence[WrappedParagraph]

    @classmethod
    def from_paragraphs(cls, paragraphs: Sequence[Paragraph], width: int, font_size: int) -> Self:
        """Wrap `paragraphs` to `width` pixels, omitting blank ones."""
        wrapped = [WrappedParagraph(style, _wrap_text(text, style, width, font_size)) for style, text in paragraphs]
        return cls(font_size, [paragraph for paragraph in wrapped if paragraph.lines])

    @property
    def height(self) -> float:
        return self.font_size * sum(
            style.space_above + len(lines) * style.scale * _LINE_SPACING for style, lines in self.paragraphs
        )

    def truncate_to_height(self, max_height: int) -> "TextColumn":
        """Shorten the longest paragraphs until the column fits in `max_height` pixels."""
        column, max_lines = self, max_height // self.font_size * 2
        while column.height > max_height and max_lines > 1:
            paragraphs = [
                WrappedParagraph(style, _truncate_lines(lines, max_lines)) for style, lines in self.paragraphs
            ]
            column = TextColumn(self.font_size, paragraphs)
            max_lines -= 1
        return column

    def draw_text(self, canvas: ImageDraw, left: int, top: float) -> None:
        for style, lines in self.paragraphs:
            top += style.space_above * self.font_size
            line_height = style.scale * self.font_size * _LINE_SPACING
            if style.has_left_bar:
                canvas.rectangle((left, top, left + _BAR_WIDTH - 1, top + line_height * len(lines)), style.grey_level)
            for line in lines:
                position = (left + style.indent, round(top + line_height / 2))
                canvas.text(position, line, style.grey_level, style.get_font(self.font_size), anchor="lm")
                top += line_height


def _truncate_lines(lines: Sequence[str], max_lines: int) -> Sequence[str]:
    if len(lines) <= max_lines:
        return lines
    retained_count = max_lines - 1
    return [*lines[:retained_count], f"[CUT SHORT: {len(lines) - retained_count} more lines]"]


def _wrap_text(text: str, style: TextStyle, width: int, font_size: int) -> list[str]:
    font, available_width = style.get_font(font_size), width - style.indent
    lines: list[str] = []
    for input_line in filter(str.strip, unicodedata.normalize("NFC", text).splitlines()):
        line_width = float("inf")  # so that each input line starts a new output line
        for fragment, fragment_width in _split_fragments(input_line, style, font, available_width):
            if line_width + fragment_width > available_width:
                lines.append("")
                line_width = 0
            lines[-1] += fragment
            line_width += fragment_width
    return [line.rstrip() for line in lines]


def _split_fragments(line: str, style: TextStyle, font: FreeTypeFont, max_width: int) -> Iterator[tuple[str, float]]:
    """Yield each word with its width in pixels. A word wider than `max_width` is yielded character by character."""
    for word in re.findall(r"\S+", line):
        characters = [*(_escape_undrawable(character, style.bold) for character in word), " "]
        escaped_word = "".join(characters)
        word_width = font.getlength(escaped_word)
        if word_width <= max_width:
            yield escaped_word, word_width
        else:
            yield from ((character, font.getlength(character)) for character in characters)


@lru_cache(4096)
def _escape_undrawable(character: str, bold: bool) -> str:
    """Return the code point of `character` if it is invisible, right-to-left or not in the font; else `character`."""
    font = load_font(24, bold=bold)
    is_undrawable = (
        not character.isprintable()
        or unicodedata.bidirectional(character) in ("R", "AL")
        or bytes(font.getmask(character)) == bytes(font.getmask(_NONCHARACTER))
    )
    return f"[U+{ord(character):04X}]" if is_undrawable else character
