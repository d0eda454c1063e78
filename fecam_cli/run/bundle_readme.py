"""The README of a bundle: what the classifier knows, how well, and how to use it."""

from collections.abc import Mapping
from contextlib import suppress

from fecam_cli.errors import counted
from fecam_cli.features.graphs import is_installed
from fecam_cli.records import HUGGING_FACE, Network
from fecam_cli.report.formats import Table, markdown_text, to_markdown
from fecam_cli.run.files import RunFiles
from fecam_cli.run.outputs import read_saved_result
from fecam_cli.run.reviewing import review_classes

TITLE = "# A fecam classifier\n"
_CLASSES = "\n## Classes\n"  # from here on, it is about what was taught

_USE = """
In this folder, with Python 3.11.4 or later:

```sh
pip install -r requirements.txt
python fecam.pyz predict photo.jpg
```

That needs no torch, and after the first command no network. An answer has the nearest class, a
confidence, and whether the photo is unknown. `--json` prints it for programs.

| command | what it does |
|---|---|
| `python fecam.pyz serve` | Answers over HTTP, with a page to drop photos on and `/openapi.json` |
| `python fecam.pyz evaluate FOLDER --report` | Tests it on a folder of photos for each class |
| `python fecam.pyz add --label NAME FOLDER` | Teaches it a class |
| `python fecam.pyz status` | Lists the classes that it has now |

From Python:

```python
import sys

sys.path.insert(0, "fecam.pyz")
from fecam_cli import Run

for answer in Run(".").predict("photo.jpg"):
    print(answer.label, answer.confidence, answer.unknown)
```
"""


def _licence(network: Network) -> str:
    """Return a sentence on the licence of the weights that a network began with."""
    name = network.training.get("backbone", network.name)
    if network.training.get("checkpoint") or (network.file and not network.trained_on):
        return "Its weights came from a file, and have the licence of whoever made that."
    if network.trained_on and network.adapted is None and "." not in name:
        return "It was trained by the maker of this classifier."
    if is_installed("timm") and not name.startswith(HUGGING_FACE):
        import timm

        with suppress(RuntimeError):  # the name is not timm's
            config = timm.models.get_pretrained_cfg(name)
            if config and config.license:
                return f"The licence of its pretrained weights is {config.license}."
    return f"The licence of its pretrained weights is on the page of {markdown_text(name)}."


def _accuracy(files: RunFiles) -> str:
    """Return a sentence on the best measure of the accuracy that the run has."""
    stats, saved = files.require_stats(), read_saved_result(files.directory)
    is_current = saved and saved.identity.get("statistics") == stats.header.identity
    if saved and is_current and saved.last_accuracy is not None and not saved.warnings:
        images = counted(saved.steps[-1].test_samples, "test image")
        copies = f", of which {saved.copies:,} were copies of taught ones" if saved.copies else ""
        return f"It was right on {saved.last_accuracy:.1f}% of {images}{copies}."
    found = review_classes(stats.classifier, files.index) if len(files.index) else []
    tested = sum(each.tested for each in found)
    if not tested:
        return "Its accuracy was not measured."
    accuracy = sum(each.tested * (each.accuracy or 0) for each in found) / tested
    return (
        f"It was right on {accuracy:.0f}% of {counted(tested, 'taught photo')}, each tested while "
        "it was left out. Photos from another day are often harder."
    )


def _classes_table(counts: Mapping[str, int]) -> str:
    rows = [[name, f"{count:,}"] for name, count in counts.items()]
    return to_markdown(Table("", ["class", "photos"], rows, [False, True]))


def readme(files: RunFiles, network: Network) -> str:
    name = network.training.get("backbone", network.name)
    size = network.preprocessing.size
    return (
        f"{TITLE}{_USE}\n## The network\n\n"
        f"It is {markdown_text(name)}, at {size} pixels. {_licence(network)}\n"
        f"{_CLASSES}\nThis is the classifier as it was handed over. {_accuracy(files)}\n\n"
        f"{_classes_table(files.image_counts())}"
    )


def without_classes(text: bytes) -> bytes:
    """Return a bundle's README without its part on the classes. Any other one stays as it is."""
    return text.partition(_CLASSES.encode())[0] if text.startswith(TITLE.encode()) else text
