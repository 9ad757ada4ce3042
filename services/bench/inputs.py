"""Prompts and pictures that no cache has seen, from a seed."""

import random
from pathlib import Path

from PIL import Image, ImageChops, ImageDraw, ImageFont

SAMPLE_PHOTO = Path(__file__).with_name("rocket.jpg")
NOUNS = (
    "apple castle desert feather glacier hammer island jacket kettle lemon "
    "magnet needle ocean pencil rabbit saddle tunnel valley wagon zebra"
)


class Inputs:
    """Makes a benchmark's random prompts and pictures."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def words(self, count: int) -> str:
        return " ".join(self.random.choices(NOUNS.split(), k=count))

    def story(self) -> str:
        return f"{self.words(8)}. Tell a long tale with all of those things."

    def photo(self) -> Image.Image:
        """The sample photograph under faint grain, which changes every tile."""
        with Image.open(SAMPLE_PHOTO) as file:
            photo = file.convert("RGB")
        grain = Image.frombytes("RGB", photo.size, self.random.randbytes(len(photo.tobytes())))
        return ImageChops.add(photo, grain.point(lambda value: value % 4))

    def screens(self) -> tuple[Image.Image, Image.Image]:
        """A 1920x1080 page of text, before and after typing in one field."""
        before = Image.new("RGB", (1920, 1080), "white")
        font = ImageFont.load_default(20)
        text = "\n".join(self.words(26) for _ in range(28))
        ImageDraw.Draw(before).multiline_text((24, 16), text, "black", font, spacing=18)
        ImageDraw.Draw(before).rectangle((1040, 860, 1360, 904), "white", "black")
        after = before.copy()
        ImageDraw.Draw(after).text((1052, 870), self.words(2), "navy", font)
        return before, after
