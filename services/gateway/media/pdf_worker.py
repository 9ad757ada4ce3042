"""The process that reads a PDF from its standard input: it lists the pages, or renders one.

A PDF is a program, which may run for hours or crash its renderer, and PDFium is not thread-safe.
So each reading gets a process of its own, with bounded time and memory. It imports nothing of ours.
"""

import contextlib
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


def read(file: bytes, arguments: list[str]) -> bytes:
    """With no arguments, returns the pages' sizes in points, as JSON. With a page's index, width
    and height, returns its RGB pixels."""
    document = pdfium.PdfDocument(file)
    if not arguments:
        return json.dumps(list(map(document.get_page_size, range(len(document))))).encode()
    index, width, height = map(int, arguments)
    document.init_forms()  # Or what has been filled in would be missing.
    page, raw = document[index], pdfium.raw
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
    except pdfium.PdfiumError as error:
        print(CAUSES.get(error.err_code, "the PDF is truncated or damaged"), end="")
        sys.exit(REFUSED)
