"""YAML and archives are read as written, within limits, and cannot reach files outside themselves."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from labels import YOLO_ROW, create_coco, get_boxes, write_files

import syn2real
from syn2real.config_loading import load_settings
from syn2real.datasets.archives import extract_archives
from syn2real.datasets.sources import read_sources
from syn2real.errors import InputError
from syn2real.yaml_loading import parse_yaml

CAPPED_SCRIPT = """
import resource, sys
from pathlib import Path
from syn2real.config_loading import read_yaml
from syn2real.datasets.archives import extract_archives
from syn2real.datasets.formats.parsing import read_xml
from syn2real.errors import InputError

for limit, value in (resource.RLIMIT_AS, 2 << 30), (resource.RLIMIT_FSIZE, 1 << 20), (resource.RLIMIT_CPU, 20):
    resource.setrlimit(limit, (value, value))
for path in map(Path, sys.argv[1:]):
    try:
        with extract_archives() as extract:
            {".yaml": read_yaml, ".xml": read_xml, ".zip": extract}[path.suffix](path)
    except InputError as error:
        print(error)
"""


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return Path(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")
def test_oversized_inputs_are_refused_under_resource_limits():
    aliases = "".join(f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 15))
    chain = "".join(f"a{level}: &a{level} [*a{level - 1}]\n" for level in range(1, 900))
    entities = "".join(f'<!ENTITY e{level} "{f"&e{level - 1};" * 10}">' for level in range(1, 11))
    cases = {
        "nested.yaml": ("a: " + "[" * 100_000, "limit of 50 levels"),
        "chain.yaml": (f"a0: &a0 x\n{chain}", "limit of 50 levels"),
        "cycle.yaml": ("a: &a {b: *a}", "refers to itself"),
        "aliases.yaml": (f"a0: &a0 x\n{aliases}", "aliases expand past the limit"),
        "large.yaml": ("a: 1\n" * 200_000, "over the limit"),
        "entities.xml": (f'<!DOCTYPE a [<!ENTITY e0 "xxxxxxxxxx">{entities}]><a>&e10;</a>', "amplification"),
    }
    write_files({name: text for name, (text, _) in cases.items()}, ".")
    write_zip("ratio.zip", {"a.png": bytes(60_000_000)})
    write_zip("bzip2.zip", {"a.png": bytes(2_000_000)}, zipfile.ZIP_BZIP2)
    causes = {name: cause for name, (_, cause) in cases.items()} | {"ratio.zip": "200 times", "bzip2.zip": "Deflate"}
    process = subprocess.run([sys.executable, "-c", CAPPED_SCRIPT, *causes], capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stderr
    for line, (name, cause) in zip(process.stdout.splitlines(), causes.items(), strict=True):
        assert line.startswith(f"{name}: ") and cause in line


@pytest.mark.parametrize("name", ["2024", "2024-13-01", "2024-01-01", "1.10", "010", "no", "1:30"])
def test_config_keeps_names_as_written(name):
    Path("c.yaml").write_text(f"experiment: {name}\ndataset:\n\xa0\xa0only_class: {name}\nseed: 010", encoding="utf-8")
    settings = load_settings("cpu", "c.yaml")
    assert (settings.experiment, settings.dataset.only_class, settings.seed) == (name, name, 10)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("dataset: {validation: 0.5}\nseed: 1\ndataset: {object_px: 20}", "line 3: the key dataset is repeated"),
        ("dataset: {test: 0.1}\ndataset.test: 0.2", "line 2: the key dataset.test is repeated"),
        ("seed: !!int many", "many"),
        ("seed: !!python/name:os.system", "line 1: could not determine a constructor"),
    ],
)
def test_config_rejects_repeated_keys_and_invalid_tags(text, cause):
    Path("c.yaml").write_text(text)
    with pytest.raises(InputError, match=f"c.yaml: .*{cause}"):
        load_settings("cpu", "c.yaml")


def test_parse_yaml_merges_anchors_and_reads_exponents():
    assert parse_yaml("a: &a {x: 1, y: 1e-4}\nb: {<<: *a, x: 2}")["b"] == {"x": 2, "y": 1e-4}


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab :#-é"),
        lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text("ab1"), values, max_size=3),
        max_leaves=8,
    )
)
def test_parse_yaml_inverts_safe_dump(value):
    assert parse_yaml(yaml.safe_dump(value)) == value


@pytest.mark.parametrize("create_system", [0, 3])
def test_zip_with_legacy_names_and_backslashes_is_read(create_system):
    image = (write_files({"a.png": None}) / "a.png").read_bytes()
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, content in {"images\\Xpave.png": image, "labels\\Xpave.txt": YOLO_ROW}.items():
            (member := zipfile.ZipInfo(name)).create_system = create_system
            archive.writestr(member, content)
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(b"Xpave", "épave".encode("cp437")))
    with extract_archives() as extract:
        dataset = read_sources([extract(Path("a.zip"))])
    assert len(get_boxes(dataset)) == 1
    assert create_system or dataset.scenes[0].path.name == "épave.png"


@pytest.mark.parametrize("is_absolute", [True, False])
@pytest.mark.parametrize("kind", ["coco", "prepared", "predictions", "cvat", "jsonl"])
def test_archive_cannot_name_image_outside_itself(kind, is_absolute):
    private = (write_files({"private.png": None}) / "private.png").absolute()
    name = str(private) if is_absolute else "../" * 30 + str(private)
    document = create_coco(name)
    files = {
        "coco": {"c.json": document},
        "prepared": {"annotations.json": document | {"info": {"syn2real": {"format": 1}}}},
        "predictions": {
            ".syn2real-predict.json": {},
            "masks.json": document["annotations"],
            "images.json": document
            | {"images": [{"id": 1, "path": name}], "info": {"syn2real_predictions": {"format": 1}}},
        },
        "cvat": {"annotations.xml": f'<annotations><image name="{name}"/></annotations>'},
        "jsonl": {"metadata.jsonl": {"file_name": name, "objects": []}},
    }[kind]
    write_zip("a.zip", {key: value if isinstance(value, str) else json.dumps(value) for key, value in files.items()})
    with pytest.raises(InputError, match="outside the"):
        syn2real.export("a.zip", "out")
    assert not Path("out/coco.zip").exists()


def test_coco_file_named_by_user_may_use_absolute_paths():
    image = (write_files({"a.png": None}, "elsewhere") / "a.png").absolute()
    assert read_sources([write_files({"c.json": create_coco(str(image))}) / "c.json"]).scenes[0].path == image
