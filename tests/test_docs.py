"""The manual's examples and links. The C++ example and the user's op are run beside their own tests."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from deploycc.cli.main import cli
from tests.support.commands import invoke
from tests.support.models import scene

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, *pages):
    return [text for page in pages for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


COMMANDS = [
    shlex.split(line, comments=True)[1:]
    for text in blocks("sh", *PAGES)
    for line in text.replace("\\\n", "").splitlines()
    if line.startswith("deploycc ")
]


@pytest.fixture
def users_folder(scenes, tmp_path, monkeypatch):
    """The files that the examples name."""
    (tmp_path / "photos").mkdir()
    for file in sorted(scenes[0].iterdir())[2:12]:
        shutil.copy(file, tmp_path / "photos")
    shutil.copytree(scenes[0], tmp_path / "val")
    shutil.copy(scenes[1], tmp_path / "val.json")
    Image.fromarray(scene()).save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_every_command_is_one_that_the_program_takes(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("inputs.npz").touch()
    assert cli.commands[words[0]].make_context(words[0], words[1:]).params


def test_the_commands_that_read_a_bundle_run(users_folder, calibrated):
    """Those that need another family, minutes or a compiler are run by that feature's tests."""
    shutil.copytree(calibrated[0], "bundle")
    elsewhere = {"--panoptic", "panoptic_val2017.json", "--html"}
    chosen = [words for words in COMMANDS if words[0] in ("predict", "eval", "bench") and not elsewhere & {*words}]
    assert len(chosen) >= 3
    for words in chosen:
        invoke(*words, *["--seconds", 0] * (words[0] == "bench"))


@pytest.mark.usefixtures("traced_once")
def test_the_python_examples_for_detectors_run(users_folder, monkeypatch):
    from deploycc.calibrator.recipe import Recipe

    lenient = Recipe.of("mask_rcnn").model_copy(update={"max_drop_unannotated": 50})  # Only two photos are held out.
    monkeypatch.setattr(Recipe, "of", lambda _family: lenient)
    scope = {"model": "maskrcnn-tiny", "pil_image": Image.fromarray(scene(1)), "rgb_array": scene(2)}
    for text in blocks("python", ROOT / "docs/python.md", ROOT / "README.md", ROOT / "docs/trtexec.md"):
        exec(text.replace("sm=[89]", "sm=[86]"), scope)  # The kernels for sm 86 are cached.
    assert Path("bundle/fp16.engine").exists() and Path("images.bin").exists()


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(100, 32)
        self.layers = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))

    def forward(self, input_ids, attention_mask):
        return self.layers(self.words(input_ids)) * attention_mask[..., None]


def test_the_python_examples_for_tensors_run(users_folder):
    factory, usage = blocks("python", ROOT / "docs/tensors.md")
    assert factory.partition("\n")[2] in (ROOT / "examples/resnet50.py").read_text()
    torch.manual_seed(0)
    ids, mask = torch.randint(100, (10, 2, 9)).numpy(), torch.ones(2, 9, dtype=torch.int64).numpy()
    samples = [{"input_ids": each, "attention_mask": mask} for each in ids]
    exec(usage, scope := {"module": Encoder().eval(), "samples": samples, "ids": ids[0], "mask": mask})
    assert scope["outputs"]["output"].shape == (2, 9, 4)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_table_is_unfilled(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    assert not re.search(r"@[A-Z]+@", page.read_text())
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
