"""Sentences as vectors of length 1: of their words, or of their meaning by a pretrained encoder."""

import zlib
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from reward_lens.errors import InputError
from reward_lens.measure.discovery.texts import Texts
from reward_lens.stats.arithmetic import divide

BUCKETS = 2**16


def embed(sentences: pa.Array, encoder: str | None) -> sparse.csr_array | np.ndarray:
    if encoder:
        model = _load(encoder)
        vectors = model.encode(sentences.to_pylist(), normalize_embeddings=True)
        return np.reshape(vectors, (len(sentences), model.get_embedding_dimension()))
    words = Texts.bare(sentences).words
    buckets = np.array([zlib.crc32(word.encode()) for word in words.spellings.to_pylist()])
    entries = np.ones(len(words.ids), np.float32), (buckets % BUCKETS)[words.ids], words.bounds
    vectors = sparse.csr_array(entries, (len(sentences), BUCKETS))
    vectors.sum_duplicates()
    sizes = np.diff(vectors.indptr)
    vectors.data = np.repeat(divide(np.ones(1), np.sqrt(sizes)), sizes)
    return vectors


@cache
def _load(encoder: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise InputError(
            'An encoder needs its extra: pip install "path/to/checkout[encoder]".'
        ) from None
    try:
        return SentenceTransformer(encoder)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the encoder {encoder!r}. Give the name of a sentence-transformers model "
            f"on the Hub, or its folder. {error}"
        ) from error
