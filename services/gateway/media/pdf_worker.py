"""The process that reads a PDF from its standard input: it lists the pages, or renders one.

A PDF is a program, which may run for hours or crash its renderer, and PDFium is not thread-safe.
So each reading gets a process of its own, with bounded time and memory. It imports nothing of ours.
"""

import contextlib
import ctypes
import json
import resource
import sys

import pypdfium2 as pdfium

MAX_SECONDS, MAX_BYTES = 30, 3 << 30
REFUSED = 3  # The exit status when standard output says why the file cannot be read.
CAUSES = {
    pdfium.raw.FPDF_ERR_PASSWORD: "the PDF is encrypted, and needs a password",
    pdfium.raw.FPDF_ERR_SECURITY: "the PDF is encrypted in a way that cannot be read",
}


class MissingFontError(Exception):
    pass


def check_fonts(page: pdfium.PdfPage) -> None:
    """Raises MissingFontError if PDFium would leave letters blank for lack of a font."""
    raw, text = pdfium.raw, page.get_textpage()
    if text.get_text_range().isascii():  # PDFium has Latin fonts of its own.
        return
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        if not 0xFF < code <= sys.maxunicode or not chr(code).isalnum():
            continue
        run = raw.FPDFText_GetTextObject(text, index)
        font = raw.FPDFTextObj_GetFont(run)
        # A scan's recognized text is invisible.
        if raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            continue
        if raw.FPDFFont_GetIsEmbedded(font) or raw.FPDFFont_GetGlyphPath(font, code, 1):
            continue
        size = ctypes.c_size_t()
        raw.FPDFFont_GetFontData(font, None, 0, size)
        if size.value:  # A Type 3 font has no file, since the PDF itself draws its letters.
            name = pdfium.PdfFont(font).get_base_name()[:100]
            raise MissingFontError(
                f"the font {name!r} is not embedded, and the server has none with its letters; "
                "embed it, or have the operator install one"
            )


def read(file: bytes, arguments: list[str]) -> bytes:
    """With no arguments, returns the pages' sizes in points, as JSON. With a page's index, width
    and height, returns its RGB pixels."""
    document = pdfium.PdfDocument(file)
    if not arguments:
        return json.dumps(list(map(document.get_page_size, range(len(document))))).encode()
    index, width, height = map(int, arguments)
    document.init_forms()  # Or what has been filled in would be missing.
    page, raw = document[index], pdfium.raw
    check_fonts(page)
    bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    place = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
    raw.FPDF_RenderPageBitmap(*place)
    if document.formenv:
        raw.FPDF_FFLDraw(document.formenv, *place)
    return bytes(bitmap.buffer)


if __name__ == "__main__":
    for limit, most in (("CPU", MAX_SECONDS), ("AS", MAX_BYTES), ("CORE", 0)):
        with contextlib.suppress(ValueError, OSError):  # macOS has no limit on address space.
            resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (most, most))
    try:
        sys.stdout.buffer.write(read(sys.stdin.buffer.read(), sys.argv[1:]))
    except MissingFontError as error:
        print(error, end="")
        sys.exit(REFUSED)
    except pdfium.PdfiumError as error:
        print(CAUSES.get(error.err_code, "the PDF is truncated or damaged"), end="")
        sys.exit(REFUSED)
