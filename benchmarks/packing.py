"""Class folders written again as Parquet and as WebDataset shards. The tests use these too."""

import io
import json
import random
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

Row = tuple[Path, int]  # an image and its label


def write_parquet(path: Path, rows: Sequence[Row], names: list[str]) -> None:
    """One file, with the columns and the metadata that Hugging Face's `datasets` writes."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    images = [{"bytes": file.read_bytes(), "path": file.name} for file, _ in rows]
    table = pa.table({"image": images, "label": [label for _, label in rows]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=100)


def write_tar(
    path: Path, files: Iterable[tuple[str, bytes]], form: int = tarfile.GNU_FORMAT
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz", format=form) as archive:
        for name, data in files:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def _members(rows: Sequence[Row]) -> Iterator[tuple[str, bytes]]:
    for key, (file, label) in enumerate(rows):
        yield f"{key:06}{file.suffix}", file.read_bytes()
        yield f"{key:06}.cls", str(label).encode()


def pack(folders: Path, target: Path, form: str, files: int = 2) -> Path:
    """Write `<split>/<class>/<image>` as "parquet" or "shards", in so many files for each split."""
    names = sorted(folder.name for folder in (folders / "train").iterdir())
    for split in sorted(folder.name for folder in folders.iterdir()):
        images = sorted(folders.glob(f"{split}/*/*"))
        rows = [(image, names.index(image.parent.name)) for image in images]
        random.Random(0).shuffle(rows)
        for k in range(files):
            part = rows[len(rows) * k // files : len(rows) * (k + 1) // files]
            if form == "parquet":
                write_parquet(target / f"data/{split}-{k:05}-of-{files:05}.parquet", part, names)
            else:
                write_tar(target / f"{split}-{k:06}.tar", _members(part))
                (target / "classnames.txt").write_text("\n".join(names))
    return target
