"""Convert a report in HTML or RTF to plain text. Text that its author struck through is removed."""

import html
import re

_BLOCK_TAGS = "p, div, li, ul, ol, tr, table, dt, dl, section, blockquote, pre, h1, h2, h3, h4, h5, h6"
_HTML_TAG = re.compile(
    rf"</?(?:{_BLOCK_TAGS.replace(', ', '|')}|html|body|br|b|i|u|s|em|strong|span|font|del|strike|td|input)"
    r"(?:\s[^<>]{0,500})?/?>",
    re.IGNORECASE,
)
_HTML_ENTITY = re.compile(r"&#?\w{1,8};")
_REMOVED_HTML = "head, script, style, del, s, strike, [hidden], [style*='line-through'], [style*='display:none']"
_STRUCK_RTF = re.compile(r"\\(?:strike|deleted)1?\b[^{}]*?(?:\\(?:strike0|deleted0|plain)\b ?|(?=\}))")


def convert_markup(text: str) -> str:
    """Return the plain text of `text`. A table row becomes a line with `|` between its cells."""
    if text.lstrip().startswith("{\\rtf"):
        from striprtf.striprtf import rtf_to_text

        return str(rtf_to_text(_STRUCK_RTF.sub("", text), errors="replace"))
    if _HTML_TAG.search(text):
        return _convert_html(text)
    return _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def _convert_html(text: str) -> str:
    from selectolax.lexbor import LexborHTMLParser

    document = LexborHTMLParser(text)
    for node in reversed(document.css(_REMOVED_HTML)):
        node.decompose()
    for node in document.css("input[type=checkbox], input[type=radio]"):
        node.insert_before("[x] " if "checked" in node.attributes else "[ ] ")
    for node in document.css("td, th"):
        # A line break would end the row. A cell with a colon has fields of its own, which need their lines.
        if ":" not in node.text():
            for line_break in node.css("br"):
                line_break.replace_with(" " if re.search(r",\s*<br", node.html or "") else "; ")
        node.insert_after(" | ")
    for node in document.css("br, dd"):
        node.insert_after("\n")
    for node in document.css(_BLOCK_TAGS):
        node.insert_before("\n")
        node.insert_after("\n")
    plain_text = document.body.text() if document.body else ""
    return "\n".join(filter(None, (line.strip() for line in plain_text.splitlines())))
