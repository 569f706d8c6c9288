import numpy as np
import pytest
from PIL import Image

from deploycc import InputError
from deploycc.bundle.manifest import Preprocess
from deploycc.bundle.store import Bundle
from deploycc.data.images import find_images, read_frame
from tests.support.models import SCENES, scene


@pytest.fixture(scope="module")
def manifest(tiny_bundle):
    return Bundle.open(tiny_bundle).manifest


def test_sizes_round_as_torchvisions_do():
    preprocess = Preprocess(min_size=800, max_size=1333, pad_multiple=32)
    assert [preprocess.resized(size) for size in ((480, 640), (386, 500))] == [(800, 1066), (799, 1036)]
    assert preprocess.canvas((799, 1036)) == (800, 1056)


def test_files_as_cameras_and_editors_save_them(manifest, tmp_path):
    rgb = scene(0, (40, 30))
    grey = rgb[..., 0]
    upright = Image.Exif()
    upright[0x0112] = 6
    Image.fromarray(np.rot90(rgb)).save(tmp_path / "turned.png", exif=upright)
    Image.fromarray(rgb).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for name, expected in {"turned": rgb, "alpha": rgb, "grey": grey[..., None], "deep": grey[..., None]}.items():
        assert (read_frame(tmp_path / f"{name}.png", manifest).pixels == expected).all(), name


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), "uint8 RGB"),
        (np.zeros((3, 8, 8), np.uint8), "uint8 RGB"),
        (np.zeros((0, 8, 3), np.uint8), "8 x 0 pixels"),
        (np.zeros((1, 5000, 3), np.uint8), "too thin"),
        (np.broadcast_to(np.uint8(0), (9000, 9000, 3)), "80,000,000"),
        (Image.new("F", (8, 8)), "32-bit"),
        (b"bytes", "not a bytes"),
        ("missing.jpg", "missing.jpg cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_rightly_is_refused(manifest, image, message):
    with pytest.raises(InputError, match=message):
        read_frame(image, manifest)


def test_a_cut_off_file_is_refused(manifest, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(SCENES[0].read_bytes()[:3000])
    with pytest.raises(InputError, match=r"cut\.jpg cannot be read"):
        read_frame(tmp_path / "cut.jpg", manifest)


def test_folders_give_each_image_its_own_name_and_skip_strays(tmp_path):
    for name in ("a/x.JPG", "a/in/x.JPG", "a/._x.jpg", "a/Thumbs.db", "a/x.JPG.overlay.png", "b/x.JPG", "c/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [*find_images([tmp_path / "a"])] == ["in/x.JPG", "x.JPG"]
    assert len(find_images([tmp_path / "a", tmp_path / "b"])) == 3
    with pytest.raises(InputError, match="holds no images"):
        find_images([tmp_path / "c"])
