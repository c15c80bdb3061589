"""Features from LangNav's model-made captions of every view (Pan et al. 2024).

A view becomes the TF-IDF vector of its words, reduced by SVD. The vocabulary, the weights and the SVD are fitted on
R2R's training houses alone, and separately for each feature file.
"""

import os
import re
import unicodedata
from collections import Counter
from itertools import chain, starmap
from pathlib import Path

import numpy as np
from tqdm import tqdm

from emnav import FEATURE_DIM, VIEW_COUNT, Features, check_input, lock_directory, wrap_parse_errors
from emnav_suite.data import layout
from emnav_suite.io import read_json
from emnav_suite.labels import read_metadata

VOCABULARY_SIZE = 1024
FEATURE_NAMES = {"features.tsv": "caption features", "tourist.tsv": "object features", "guide.tsv": "scene features"}

Captions = dict[str, list[dict]]  # viewpoint -> for each of its 36 views, the text for each feature file


def tokenize(text: str) -> list[str]:
    return re.findall(r"\w+", unicodedata.normalize("NFKC", text).lower())


def parse_view(view: dict) -> dict[str, str]:
    scene = view["global_cap"]
    objects = " ".join(detection["obj_class"] + " " + detection["caption"] for detection in view["dense_cap"])
    return {"features.tsv": scene + " " + objects, "tourist.tsv": objects, "guide.tsv": scene}


def load_captions(path: Path) -> Captions:
    captions = {}
    with wrap_parse_errors(path, "not a house's captions"):
        for viewpoint, views in read_json(path).items():
            with wrap_parse_errors(f"{path}, viewpoint {viewpoint}", "not the captions of 36 views"):
                captions[viewpoint] = [parse_view(views[str(index)]) for index in range(VIEW_COUNT)]
    check_input(any(tokenize(view["features.tsv"]) for view in chain(*captions.values())), "%s: no captions", path)
    return captions


def compute_tf_idf(texts: list[str], vocabulary: dict[str, int], idf: np.ndarray) -> np.ndarray:
    """Return unit-length rows, (texts, vocabulary)."""
    counts = np.zeros((len(texts), len(vocabulary)), np.float32)
    for row, text in enumerate(texts):
        np.add.at(counts[row], [vocabulary[word] for word in tokenize(text) if word in vocabulary], 1)
    weighted = np.log1p(counts) * idf
    return weighted / np.linalg.norm(weighted, axis=1, keepdims=True).clip(1e-9)


def make_feature_file(path: Path, houses: dict[str, Captions], training_scans: set[str]) -> None:
    texts = {scan: [view[path.name] for view in chain(*houses[scan].values())] for scan in houses}
    training_texts = [texts[scan] for scan in houses if scan in training_scans]
    frequency = Counter(word for text in chain(*training_texts) for word in set(tokenize(text)))
    if not frequency:
        layout.report_skipped("files for which the training captions have no words", [path.name])
        return
    words = sorted(frequency, key=lambda word: (-frequency[word], word))[:VOCABULARY_SIZE]
    vocabulary = {word: column for column, word in enumerate(words)}
    view_count = sum(map(len, training_texts))
    idf = np.log([view_count / frequency[word] for word in words], dtype=np.float32)

    # The right singular vectors are the Gram matrix's eigenvectors, and it is summed house by house.
    gram = np.zeros((len(words), len(words)))
    for house_texts in tqdm(training_texts, "fitting", leave=False, disable=None):
        rows = compute_tf_idf(house_texts, vocabulary, idf)
        gram += rows.T @ rows
    basis = np.linalg.eigh(gram).eigenvectors[:, ::-1][:, :FEATURE_DIM].astype(np.float32)

    panoramas = []
    for scan in tqdm(houses, path.name, leave=False, disable=None):
        views = compute_tf_idf(texts[scan], vocabulary, idf) @ basis
        for index, viewpoint in enumerate(houses[scan]):
            panoramas.append((scan, viewpoint, views[index * VIEW_COUNT :][:VIEW_COUNT]))
    name = FEATURE_NAMES[path.name]
    if path.exists():  # it is kept, and gets this name only if it has this digest
        layout.write_metadata(path, name, Features(path, panoramas.__iter__))
    else:
        layout.write_features(path, name, starmap(layout.format_feature_row, panoramas))
        print(f"{path}: {name} for {len(houses)} houses, fitted on {len(training_texts)}")


def find_pending_files(directory: Path) -> list[Path]:
    """Return the feature files that are missing, or whose metadata has this module's name but no digest."""
    pending = []
    for file_name, name in FEATURE_NAMES.items():
        path = directory / file_name
        metadata = read_metadata(path)
        if not os.path.lexists(path) or (metadata.get("name") == name and "digest" not in metadata):
            pending.append(path)
    return pending


def make_caption_features(directory: Path) -> None:
    for file_name in FEATURE_NAMES:
        if os.path.lexists(directory / file_name):
            print(directory / file_name, "is kept; move it away to make it again")
    if not find_pending_files(directory):
        return
    training_scans = layout.load_scans(layout.get_split_path(directory, "r2r", "train"))
    paths = layout.find_scan_files(directory / "captions", ".json")
    check_input(training_scans & paths.keys(), "%s: no captions/<scan>.json for any training house", directory)
    with lock_directory(directory):
        houses = {scan: load_captions(paths[scan]) for scan in tqdm(paths, "reading", leave=False, disable=None)}
        for path in filter(Path.exists, layout.get_split_paths(directory, "r2r")):
            layout.report_skipped(f"houses of {path.name} with no captions", layout.load_scans(path) - houses.keys())
        for path in find_pending_files(directory):
            make_feature_file(path, houses, training_scans)
