"""Remove near-duplicate documents with MinHash, from JSON Lines such as {"id": 7, "text": "..."}.

    python examples/near_duplicates.py [INPUT...]

A document's signature holds the least hash of its three-word shingles under each of 128 hash functions. Two signatures
agree in about the same share of places as the documents share shingles. The first job groups documents that agree on a
whole band of the signature, so only likely pairs are compared. A document is dropped if it is like one with a lower id.
The second job is an anti-join, which keeps the documents that were not dropped. Ids must be distinct.
"""

import re
import sys
import zlib

import numpy as np

import aiomr

STORY = "the ferry left the harbour at dawn with forty passengers and a cargo of salt bound for the northern islands"
SAMPLE = [
    {"id": 1, "text": STORY},
    {"id": 2, "text": "a recipe for bread needs only flour and water and salt and a good deal of patience"},
    {"id": 3, "text": STORY.upper() + " today"},
]
HASHES, BAND, THRESHOLD = 128, 4, 0.7
FACTORS, OFFSETS = np.random.default_rng(0).integers(1 << 64, size=(2, HASHES), dtype=np.uint64)


def signature(text):
    words = re.findall(r"\w+", text.lower())
    shingles = {" ".join(words[at : at + 3]) for at in range(max(len(words) - 2, 1))}
    hashes = np.array([zlib.crc32(shingle.encode()) for shingle in shingles], np.uint64)
    return ((hashes[:, None] * FACTORS + OFFSETS) >> 32).min(axis=0).astype(np.uint32)


def bands(document):
    whole = signature(document["text"])
    value = document["id"], whole.tobytes()
    for start in range(0, HASHES, BAND):
        yield (start, whole[start : start + BAND].tobytes()), value


def later_copies(band, documents):
    originals = []  # copies are left out, so a page that comes a million times is not compared a million times over
    for number, packed in documents:
        own = np.frombuffer(packed, np.uint32)
        if any(np.mean(own == other) >= THRESHOLD for other in originals):
            yield number, True
        else:
            originals.append(own)


def by_id(document):
    yield document["id"], document


find_copies = aiomr.Job(bands, later_copies, sort_values=True)
drop_copies = aiomr.Job({"documents": by_id, "copies": None}, aiomr.Join("anti")) | aiomr.Map(lambda pair: pair[1])


def deduplicate(pool, documents):
    copies = pool.run_sync(find_copies, documents)
    return pool.run_sync(drop_copies, {"documents": documents, "copies": copies})


if __name__ == "__main__":
    with aiomr.Pool() as pool:
        for document in deduplicate(pool, aiomr.jsonl(sys.argv[1:]) if sys.argv[1:] else aiomr.items(SAMPLE)):
            print(document)
