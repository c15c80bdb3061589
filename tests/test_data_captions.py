"""`data captions`."""

import json
import shutil

import numpy as np
import pytest
from data_helpers import FILES, SCANS, VIEWPOINTS, capture_data_error, read_files, read_views, run_data, write_files

CAPTIONS = FILES["captions/house1.json"]


@pytest.fixture
def directory(tmp_path):
    return write_files(tmp_path / "mes données", FILES)


@pytest.mark.parametrize(
    ("file_name", "template"),
    [("features.tsv", "{scene} bed {object}"), ("tourist.tsv", "bed {object}"), ("guide.tsv", "{scene}")],
)
def test_captions_match_svd_of_training_tf_idf(directory, file_name, template):
    run_data("captions", directory)
    texts = [
        template.format(scene=view["global_cap"], object=view["dense_cap"][0]["caption"]).split()
        for scan in SCANS
        for views in json.loads(FILES[f"captions/{scan}.json"]).values()
        for view in views.values()
    ]
    vocabulary = sorted(set().union(*texts))
    counts = np.array([[text.count(word) for word in vocabulary] for text in texts])
    training = slice(2 * len(VIEWPOINTS) * 36)
    rows = np.log(1 + counts) * -np.log((counts[training] > 0).mean(0))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    expected = rows @ np.linalg.svd(rows[training], full_matrices=False).Vh[:64].T
    views = read_views(directory, file_name)
    actual = np.concatenate([views[scan, viewpoint] for scan in SCANS for viewpoint in VIEWPOINTS])
    signs = np.sign((actual * expected).sum(0))  # a singular vector's sign is arbitrary
    np.testing.assert_allclose(actual * signs, expected, atol=1e-4)


def test_captions_makes_only_missing_files(directory):
    run_data("captions", directory)
    write_files(directory, {"features.tsv": b"the user's own"})
    files = read_files(directory)
    for path in *directory.glob("tourist.*"), *directory.glob("guide.*"):
        path.unlink()
    run_data("captions", directory)
    assert read_files(directory) == files


def test_captions_reports_houses_without_captions(directory, capsys):
    shutil.rmtree(directory / "cvdn")
    (directory / "captions/house2.json").rename(directory / "captions/._house2.json")
    run_data("captions", directory)
    assert {scan for scan, _ in read_views(directory)} == {"house1", "château 3"}
    assert capsys.readouterr().err.endswith("no captions (1): house2\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_captions_ignores_encoding_case_and_key_order(directory, encoding):
    run_data("captions", directory)
    expected = (directory / "features.tsv").rename(directory / "expected.tsv").read_bytes()
    text = json.dumps(json.loads(CAPTIONS), indent=2, sort_keys=True).replace("word", "Ｗord")
    (directory / "captions/house1.json").write_text(text, encoding, newline="\r\n")
    run_data("captions", directory)
    assert (directory / "features.tsv").read_bytes() == expected


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (CAPTIONS[:-9], "cut off"),
        (b"{}", "no captions"),
        (CAPTIONS.replace(b'"35"', b'"36"'), "viewpoint a"),
        (CAPTIONS.replace(b'"bed"', b"null"), "viewpoint a"),
        (FILES["r2r/R2R_train.json"], "not a house's captions"),
        (b"viewpoint,caption\na,a bed\n", "not a JSON"),
        (CAPTIONS.replace(b"bed", "canapé".encode("latin-1")), "UTF-8"),
    ],
    ids=["truncated", "empty", "view missing", "null", "episodes", "CSV", "Latin-1"],
)
def test_captions_rejects_invalid_file(directory, capsys, content, expected_text):
    write_files(directory, {"captions/house1.json": content})
    line = capture_data_error(capsys, "captions", directory)
    assert "house1.json" in line
    assert expected_text in line
    assert not list(directory.glob("features.*"))
