"""Print the commonest words of some text. This is what `make demo` runs.

    python examples/top_words.py [INPUT...]
    aiomr run examples/top_words.py:job INPUT...

Two jobs in a pipeline: one counts the words, and the next keeps the ten largest counts.
"""

import re
import sys

import aiomr

SAMPLE = ["Rain on the roof, rain on the road,", "and the road runs down to the sea."]
WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)*")  # letters, perhaps with apostrophes between them


def words(line):
    for word in WORD.findall(line.lower()):
        yield word, 1


def by_count(pair):
    word, count = pair
    yield "commonest", (count, word)


job = aiomr.Job(words, aiomr.Sum()) | aiomr.Job(by_count, aiomr.Top(10))

if __name__ == "__main__":
    try:
        result = aiomr.run_sync(job, sys.argv[1:] or aiomr.items(SAMPLE), progress=sys.stderr.isatty())
    except aiomr.Error as error:
        sys.exit(str(error))
    for count, word in result.to_dict().get("commonest", []):
        print(f"{count:>10,}  {word}")
    counting = result.history.earlier[0].stats
    print(
        f"{counting.map.records_out:,} words, {counting.reduce.records_out:,} distinct, "
        f"from {counting.map.records_in:,} lines in {result.history.total_seconds:.2f} s"
    )
