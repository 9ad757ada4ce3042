"""Small PDF and TIFF files."""

import base64
import io

# A standard security handler whose user password is not empty.
ENCRYPTION = "/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{0}>/U<{0}>>>/ID[<00><00>]".format(
    "ab" * 32
)

# The reader must bring this font. Its text is in UTF-16.
CHINESE_FONT = (
    "/Song<</Type/Font/Subtype/Type0/BaseFont/STSong-Light/Encoding/UniGB-UCS2-H/DescendantFonts["
    "<</Type/Font/Subtype/CIDFontType0/BaseFont/STSong-Light"
    "/CIDSystemInfo<</Registry(Adobe)/Ordering(GB1)/Supplement 2>>>>]>>"
)


def text_at(x, y, size, text, bold=False):
    return f"BT /{'Bold' if bold else 'Plain'} {size} Tf {x} {y} Td ({text}) Tj ET\n"


def pdf(*pages, size=(144, 72), page_keys="", trailer_keys=""):
    """Each page is its drawing commands."""
    fonts = "".join(
        f"/{name}<</Type/Font/Subtype/Type1/BaseFont/{font}>>"
        for name, font in (("Plain", "Helvetica"), ("Bold", "Helvetica-Bold"))
    )
    fonts += CHINESE_FONT
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for commands in pages:
        keys = f"/MediaBox[0 0 {size[0]} {size[1]}]/Resources<</Font<<{fonts}>>>>{page_keys}"
        objects.append(f"<</Type/Page/Parent 2 0 R{keys}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(commands)}>>\nstream\n{commands}\nendstream")
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer_keys}>>"
    return f"{text}{table}{trailer}\nstartxref\n{len(text)}\n%%EOF\n".encode()


def tiff(first, *others):
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    return file.getvalue()


def data_url(file, kind="application/pdf"):
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"
