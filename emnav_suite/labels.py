"""Label a data directory's houses and features by their content. emnav.py imports this, so it does not import emnav."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

SCAN_ID_LENGTH = 11
# The first three characters of the ids of Matterport3D's 90 houses.
SCAN_ID_PREFIXES = """
17D 1LX 1pX 29h 2az 2n8 2t7 5Lp 5ZK 5q7 759 7y3 819 82s 8WU ARN B6B D7G D7N E9u EDJ EU6 Gdv Hxp
JF1 JeF Jmb PX4 Pm6 PuK QUC RPm S9h SN8 TbH ULs UwV Uxm V2X VFu VLz VVf Vt2 Vvo Vzq WYY X7H XcA
YFu YVU YmJ Z6M ZMo aay ac2 b8c cV4 dhj e9z fzy gTV gYv gZ6 gxd i5n jh4 jtc kEZ mJX oLB p5w pLe
pRb pa4 q9v qoi r1Q r47 rPc rqf s8p sKL sT4 uNb ur6 vyr wc2 x8F yqs zsN
"""
OFFICIAL_EPISODE_COUNTS = {
    "R2R_train.json": 4675,
    "R2R_val_seen.json": 340,
    "R2R_val_unseen.json": 783,
    "train.json": 4742,
    "val_seen.json": 382,
    "val_unseen.json": 907,
}
FEATURE_FILES = ("features.tsv", "tourist.tsv", "guide.tsv")
# The feature files on which docs/results.md was measured need no metadata.
PUBLISHED_FEATURE_NAMES = {
    "977252f51a8d3b9fd830128f471ec777b42b4c4307a6c348702b9e221770cbf3": "caption features",
    "01b62580a54f4c7f600ae9195b43852c2c1d89efe8ca605c94d9acc691881ad3": "object features",
    "4d29cb4387f953c49f36f2256457eca87d30040720d400fe7c56b8edc0a806d5": "scene features",
}


def read_metadata(feature_path: Path) -> dict:
    """Return the JSON object beside a feature file, or an empty one."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(feature_path.with_suffix(".json").read_bytes()))
    return {}


def get_features_name(features: Any) -> str:
    """Return the name stored for the digest of an `emnav.Features`, under any feature file's name in its directory."""
    path = features.origin
    digest = features.digest.hexdigest()
    for file_name in path.name, *FEATURE_FILES:
        metadata = read_metadata(path.with_name(file_name))
        if metadata.get("digest") == digest and "name" in metadata:
            return str(metadata["name"])
    return PUBLISHED_FEATURE_NAMES.get(digest, f"features from {path.name}")


def describe_houses(scans: Collection, episodes: dict, paths: dict) -> str:
    """`episodes` and `paths` are by split, and `scans` are the houses that have a graph and features."""
    prefixes = SCAN_ID_PREFIXES.split()
    is_matterport = all(len(scan) == SCAN_ID_LENGTH and scan[:3] in prefixes for scan in map(str, scans))
    houses = "Matterport3D houses" if is_matterport else "your own houses"
    episode_scans = [episode.scan for split in episodes for episode in episodes[split]]
    listed_count = len(set(episode_scans))
    if len(scans) < listed_count:
        return f"{houses} ({len(scans)} of {listed_count})"
    for split, path in paths.items():
        if is_matterport and len(episodes.get(split, [])) < OFFICIAL_EPISODE_COUNTS[path.name]:
            return f"{houses} (a subset: {len(episode_scans)} episodes in {listed_count} houses)"
    return houses


def describe_data(scans: Collection, episodes: dict, paths: dict, features: list) -> str:
    """Only the whole of the official data gets a label that starts "Matterport3D houses,"."""
    return describe_houses(scans, episodes, paths) + ", " + " and ".join(map(get_features_name, features))
