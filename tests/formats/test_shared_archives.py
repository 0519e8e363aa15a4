"""A file that can be read only from its start, because of where it lies, still keeps every worker busy."""

import zipfile

import aiomr


def test_one_member_of_a_zip_is_shared(pool, tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", "n,note\n" + "".join(f'{n},"two\nlines"\n' for n in range(1000)) + "x,\n")
    source = aiomr.csv(f"zip://*.csv::{tmp_path}/export.zip")

    result = pool.run_sync(aiomr.Map(lambda row: int(row["n"])), source, skip_bad_records=1)

    assert list(result) == list(range(1000)) and result.stats.map_tasks == 2
    assert [each.path for each in result.skipped] == [f"zip://a.csv::{tmp_path}/export.zip"]
