"""Wheels made on the spot, in a folder that uv takes as a package index."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.url = folder.as_uri()

    def publish(
        self,
        name: str,
        version: str,
        files: Mapping[str, str] | None = None,
        requires: Sequence[str] = (),
        yanked: bool = False,
    ) -> None:
        """Files under `bin/` are installed as programs."""
        project = self.folder / re.sub(r"[-_.]+", "-", name)
        project.mkdir(parents=True, exist_ok=True)
        stem = f"{project.name.replace('-', '_')}-{version}"
        metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
        metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
        contents = {
            **{re.sub("^bin/", f"{stem}.data/scripts/", k): v for k, v in (files or {}).items()},
            f"{stem}.dist-info/METADATA": "\n".join(metadata) + "\n",
            f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"
            "Tag: py3-none-any\n",
        }
        record = f"{stem}.dist-info/RECORD"
        contents[record] = "".join(f"{path},,\n" for path in [*contents, record])
        wheel = project / f"{stem}-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            for path, text in contents.items():
                archive.writestr(path, text)
        with open(project / "index.html", "a") as page:
            mark = ' data-yanked=""' if yanked else ""
            page.write(f'<a href="{wheel.name}"{mark}>{wheel.name}</a>\n')
