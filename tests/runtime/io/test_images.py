import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from hecompile import InputError
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.io.readers import read_rows

COLOUR = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10
GREY = COLOUR[..., 0]


def read(path, *shape, **options):
    return read_rows(path, [ModelInput("x", shape, "float32")], **options)


def test_images_follow_the_models_layout(tmp_path):
    Image.fromarray(COLOUR).save(path := tmp_path / "a.png")
    np.testing.assert_array_equal(read(path, 2, 4, 3)["x"][0], COLOUR)
    np.testing.assert_array_equal(read(path, 3, 2, 4)["x"][0], COLOUR.transpose(2, 0, 1))
    assert read(path, 1, 2, 4)["x"].shape == (1, 1, 2, 4)
    for shape, message in [((1, 4, 2), "4 wide and 2 high"), ((5, 5), "resize"), ((24,), "order")]:
        with pytest.raises(InputError, match=message):
            read(path, *shape)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L"])
def test_transparency_is_kept_or_refused_unless_all_is_opaque(tmp_path, mode):
    image, path = Image.fromarray(GREY).convert(mode), tmp_path / "a.png"
    image.save(path)
    np.testing.assert_array_equal(read(path, 2, 4)["x"][0], GREY)
    if "A" in mode:
        image.putalpha(Image.fromarray(np.sign(GREY) * np.uint8(255)))
    image.save(path, **({} if "A" in mode else {"transparency": 0}))
    for shape in [(2, 4), (2, 4, 3)]:
        with pytest.raises(InputError, match="transparent pixels"):
            read(path, *shape)
    np.testing.assert_array_equal(read(path, 2, 4, 4)["x"][0, ..., 3], np.sign(GREY) * 255)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_deep_grey_keeps_its_values_in_every_channel(tmp_path, suffix):
    deep = GREY.astype(np.uint16) * 257
    Image.fromarray(deep).save(path := tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(read(path, 3, 2, 4)["x"][0], [deep] * 3)


def deep_colour_png(pixels):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    lines = b"".join(b"\0" + line.tobytes() for line in pixels)
    header = b"IHDR" + struct.pack(">IIBBBBB", 4, 2, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [header, b"IDAT" + zlib.compress(lines), b"IEND"])
    )


def test_deep_colour_is_refused_since_it_would_lose_its_scale(tmp_path):
    pixels = (COLOUR.astype(np.uint16) * 257).astype(">u2")
    (tmp_path / "a.png").write_bytes(deep_colour_png(pixels))
    (tmp_path / "a.ppm").write_bytes(b"P6 4 2 65535 " + pixels.tobytes())
    for name in ("a.png", "a.ppm"):
        with pytest.raises(InputError, match="16 bits for each"):
            read(tmp_path / name, 2, 4, 3)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png"])
def test_each_page_is_a_row(tmp_path, suffix):
    first, *others = (Image.fromarray(GREY + page) for page in np.arange(3, dtype=np.uint8))
    first.save(path := tmp_path / f"a{suffix}", save_all=True, append_images=others)
    np.testing.assert_array_equal(read(path, 2, 4)["x"], [GREY, GREY + 1, GREY + 2])


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_a_file_that_is_cut_short_loses_no_page_in_silence(tmp_path, suffix):
    first, *others = (Image.fromarray(GREY + page) for page in np.arange(3, dtype=np.uint8))
    first.save(path := tmp_path / f"a{suffix}", save_all=True, append_images=others)
    content = path.read_bytes()
    for length in range(0, len(content), 5):
        path.write_bytes(content[:length])
        with suppress(InputError):
            assert len(read(path, 2, 4)["x"]) == 3


@pytest.fixture
def folder(tmp_path):
    for number, suffix in [(10, "PNG"), (9, "jfif"), (100, "bmp")]:
        Image.fromarray(np.full((2, 2), number, np.uint8)).save(
            tmp_path / f"n{number}.{suffix}", quality=100
        )
    for name in ("labels.csv", "Thumbs.db", ".DS_Store"):
        (tmp_path / name).write_text("no image")
    return tmp_path


def test_a_folder_is_read_in_natural_order_and_scaled_only_on_request(folder):
    assert read(folder, 4)["x"][:, 0].tolist() == [9, 10, 100]
    assert read(folder, 4, divisor=2)["x"][:, 0].tolist() == [4.5, 5, 50]


def test_a_bad_image_in_a_folder_costs_only_its_row(folder):
    (folder / "n11.png").write_text("cut short")
    Image.fromarray(GREY).save(folder / "n200.png")
    rows = read(folder, 2, 2)
    assert rows["x"][:, 0, 0].tolist() == [9, 10, np.inf, 100, np.inf]
    assert rows.unreadable["x"].rows.tolist() == [2, 4]
    assert "n11.png: it is not a readable image" in rows.unreadable["x"].cause


@pytest.mark.parametrize("name", ["photo.heic", "scan", "more/", "deep.png"])
def test_nothing_in_a_folder_is_passed_over_in_silence(folder, name):
    if name.endswith("/"):
        (folder / name).mkdir()
    else:
        Image.fromarray(np.zeros((2, 2), np.uint16)).save(folder / name, "PNG")
    with pytest.raises(InputError, match=name.rstrip("/")):
        read(folder, 4)
