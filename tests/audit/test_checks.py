"""The checks on arrays, against brute force and planted faults."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, sparse, spatial
from sklearn.datasets import load_digits
from sklearn.preprocessing import normalize

from benchmarks.audit import COPY_KINDS, make_copy
from densenet_slim.audit import alignment, analysis, duplicates, label_errors, neighbors


def make_textures(count, seed=0):
    fields = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal((count, 32, 32)), (0, 2, 2))
    return np.clip(fields * 300 + 128, 0, 255).astype(np.uint8)


def make_thumbnail(image):
    return np.asarray(image.resize((32, 32), Image.Resampling.BICUBIC))


def make_clusters(labels, seed=0, separation=1.0):
    random = np.random.default_rng(seed)
    centers = separation * random.standard_normal((labels.max() + 1, 48))
    return (centers[labels] + random.standard_normal((len(labels), 48))).astype(np.float32)


def analyze(embeddings, labels, thumbnails=None, groups=None):
    hashes = np.arange(len(labels), dtype=np.uint64)
    thumbnails = np.zeros((len(labels), 32, 32), np.uint8) if thumbnails is None else thumbnails
    groups = np.zeros_like(hashes) if groups is None else groups.astype(np.uint64)
    return analysis.analyze_images(analysis.ImageArrays(embeddings, thumbnails, labels[:, None], hashes, groups))


def list_reported(scores):
    return np.flatnonzero(scores.probabilities > 0.5).tolist()


@pytest.mark.parametrize("count", [1, 3, 200])
def test_neighbors_equal_brute_force_outside_the_group(count):
    random = np.random.default_rng(count)
    vectors, groups = normalize(random.standard_normal((count, 8), "f4")), np.arange(count) // 2
    indices, _ = neighbors.find_neighbors(vectors, 4, groups)
    for row, distances in enumerate(spatial.distance.cdist(vectors, vectors)):
        expected = [index for index in np.argsort(distances) if groups[index] != groups[row]]
        assert indices[row].tolist() == [*expected, -1, -1, -1, -1][:4]


def test_trees_find_close_pairs_with_linear_work(monkeypatch):
    monkeypatch.setattr(neighbors, "MAX_EXACT_COUNT", 0)
    monkeypatch.setattr(neighbors, "_LEAF_SIZE", 64)
    random = np.random.default_rng(0)
    originals = random.standard_normal((1000, 32), "f4")
    vectors = normalize(np.vstack([originals, originals + 0.2 * random.standard_normal(originals.shape, "f4")]))
    indices, _ = neighbors.find_neighbors(vectors, 3, np.arange(2000))
    assert (indices[:1000, 0] == np.arange(1000, 2000)).mean() > 0.98
    assert all(len(set(row)) == 3 for row in indices.tolist())
    assert sum(len(rows) * len(columns) for rows, columns in neighbors._iterate_blocks(vectors)) <= 2000 * 64 * 8


@pytest.mark.parametrize("kind", COPY_KINDS)
def test_similarity_separates_copies_from_other_images(kind):
    textures, random = make_textures(30), np.random.default_rng(0)
    copies = np.stack([make_thumbnail(make_copy(texture, kind, random)) for texture in textures])
    similarities = alignment.compute_similarities(textures, copies)
    assert similarities.min() > 0.9
    np.testing.assert_allclose(alignment.compute_similarities(copies, textures), similarities, atol=1e-4)
    assert alignment.compute_similarities(textures, np.roll(copies, 1, 0)).max() < 0.8


def test_similarity_ignores_contrast_and_is_zero_for_flat_images():
    textures, flat = make_textures(2), np.full((2, 32, 32), 7, np.uint8)
    assert alignment.compute_similarities(textures, textures // 2 + 90).min() > 0.99
    assert alignment.compute_similarities(flat, flat).tolist() == [0, 0]


def test_many_equal_images_and_a_near_copy_form_one_set():
    sources = np.r_[np.arange(20), [3] * 100, 3]
    thumbnails, hashes = make_textures(20)[sources], np.r_[sources[:-1], 99]
    thumbnails[-1] //= 2
    result = duplicates.find_duplicates(normalize(make_clusters(sources)), thumbnails, hashes, None)
    assert ((result.set_ids == result.set_ids[3]) == (sources == 3)).all()
    assert (result.matches[20:] == 3).all() and (result.matches[sources != 3] == -1).all()
    assert (result.similarities[20:-1] == 1).all() and 0.99 < result.similarities[-1] < 1


def test_the_threshold_rises_among_similar_digits():
    digits = load_digits()
    images = np.uint8(digits.images[digits.target == 0][:100] * 15)
    thumbnails = np.stack([make_thumbnail(Image.fromarray(image)) for image in [*images, images[0] // 2]])
    arguments = normalize(thumbnails.reshape(101, -1).astype("f4")), thumbnails, np.arange(101)
    assert (duplicates.find_duplicates(*arguments, 0.9).matches >= 0).sum() > 40
    matches = duplicates.find_duplicates(*arguments, None).matches
    assert matches[100] == 0 and (matches >= 0).sum() <= 6


@pytest.mark.parametrize("counts", [(70, 70, 70), (250, 12, 8)])
@pytest.mark.parametrize("seed", range(2))
def test_exactly_the_changed_labels_are_reported(counts, seed):
    true_labels = np.repeat([0, 1, 2], counts)
    labels, changed = true_labels.copy(), [0, 1, len(true_labels) - 1]
    labels[changed] = 1
    scores = label_errors.score_labels(make_clusters(true_labels, seed), labels[:, None], np.arange(len(labels)))
    assert list_reported(scores) == changed
    assert scores.corrections[changed, 1].tolist() == [0, 0, 2]


@pytest.mark.parametrize("seed", range(3))
def test_uninformative_embeddings_report_no_label(seed):
    labels = np.repeat([0, 1, 2], (150, 40, 10))
    assert not list_reported(label_errors.score_labels(make_clusters(labels, seed, 0), labels[:, None], np.arange(200)))


@pytest.mark.parametrize("link", ["group", "duplicate"])
def test_linked_images_are_not_evidence_for_each_other(link):
    sources = np.r_[[0] * 11, np.arange(120)]
    embeddings, labels = make_clusters(np.arange(120) % 2)[sources], np.where(sources == 0, 1, sources % 2)
    assert not list_reported(analyze(embeddings, labels).labels)
    links = {"groups": sources + 1} if link == "group" else {"thumbnails": make_textures(120)[sources]}
    assert list_reported(analyze(embeddings, labels, **links).labels) == list(range(12))


def test_folds_keep_components_whole_and_spread_rare_classes():
    random = np.random.default_rng(0)
    components, labels = random.permutation(300) // 3, random.integers(0, 2, 300)
    labels[np.unique(components, return_index=True)[1][::20]] = 2
    folds = label_errors.assign_folds(sparse.csr_array(np.eye(3)[labels]), components)
    assert len(set(zip(components, folds, strict=True))) == 100
    assert len(set(folds[labels == 2])) == 5


def test_multi_label_errors_name_the_label_and_skip_masked_cells():
    random = np.random.default_rng(0)
    labels = (random.random((300, 4)) < [0, 0.5, 0.3, 0.15]).astype(np.int8)
    embeddings = ((labels - labels.mean(0)) @ random.normal(0, 2, (4, 48)) + random.standard_normal((300, 48))).astype(
        "f4"
    )
    labels[[0, 1], [1, 3]] ^= 1
    labels[2], labels[100:200, 2] = -1, -1
    scores = label_errors.score_labels(embeddings, labels, np.arange(300))
    assert list_reported(scores) == [0, 1] and scores.corrections[:2, 0].tolist() == [1, 3]
    assert np.isnan(scores.probabilities[2]) and scores.is_checked.any(1).tolist() == [False, True, True, True]


def test_an_outlier_is_not_hidden_by_its_own_group():
    labels = np.arange(120) % 2
    embeddings, groups = np.exp(make_clusters(labels) / 4), np.r_[[1] * 15, [0] * 105]
    embeddings[:15] = np.eye(48)[0]
    assert analyze(embeddings, labels).outlier_scores[:15].max() < 0
    assert np.flatnonzero(analyze(embeddings, labels, groups=groups).outlier_scores > 5).tolist() == list(range(15))


def test_constant_embeddings_give_no_finding():
    result = analyze(np.ones((150, 200), np.float32), np.arange(150) % 2)
    assert result.labels.probabilities.max() < 0.5 and not result.outlier_scores.any()
