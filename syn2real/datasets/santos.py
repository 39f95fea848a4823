"""The public side-scan dataset of Pessanha Santos et al. (2024), doi:10.6084/m9.figshare.24574879, CC BY 4.0."""

import shutil
import zipfile
from pathlib import Path

import pooch
from filelock import FileLock

from syn2real.console import print_message
from syn2real.errors import InputError, format_error

BASE_URL = "https://ndownloader.figshare.com/files/"
CLASSES = ("MILCO", "NOMBO")
ARCHIVES = {  # year: (file id, MD5)
    "2010": ("43169008", "43347a0cc383c0d3dbe0d24ae56f328d"),
    "2015": ("43169002", "93dfbb4fb7987734152c372496b4884c"),
    "2017": ("43169005", "9c2de230a2bbf654921416bea6fc0f42"),
    "2018": ("43169011", "25d091044a10c78674fedad655023e3b"),
    "2021": ("43168999", "b84749b21fa95a4a4c7de3741db78bc7"),
}


def fetch_santos(cache_directory: Path) -> Path:
    """Download the dataset unless it is cached, and return a YOLO directory with one subdirectory per year.

    Args:
        cache_directory: Receives the downloads in archives/ and the extracted files in santos/.
    """
    directory = cache_directory / "santos"
    directory.mkdir(parents=True, exist_ok=True)
    class_names_path = directory / "classes.txt"  # written last, so it marks a complete extraction
    with FileLock(cache_directory / "santos.lock"):
        if not class_names_path.exists():
            for year, (file_id, md5) in ARCHIVES.items():
                archive_path = _download_archive(BASE_URL + file_id, md5, cache_directory / "archives" / f"{year}.zip")
                with zipfile.ZipFile(archive_path) as archive:
                    archive.extractall(directory / year)
            class_names_path.write_text("\n".join(CLASSES), encoding="utf-8")
        for year in ARCHIVES:  # makes each year usable as a separate source
            if not (directory / year / class_names_path.name).exists():
                shutil.copy(class_names_path, directory / year)
    print_message(f"Using {directory}: Pessanha Santos et al. (2024), doi:10.6084/m9.figshare.24574879, CC BY 4.0")
    return directory


def _download_archive(url: str, md5: str, path: Path) -> str:
    pooch.get_logger().setLevel("WARNING")
    try:
        return pooch.retrieve(url, f"md5:{md5}", path.name, path.parent, progressbar=True)
    except ValueError:
        raise InputError(f"{url}: the download's MD5 is not {md5}, so it was discarded") from None
    except OSError as error:
        raise InputError(f"{url}: cannot download it to {path}: {format_error(error)}") from None
