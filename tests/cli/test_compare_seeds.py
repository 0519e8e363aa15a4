"""`aiomr compare --seeds`."""

import pytest

from aiomr.cli import compare
from aiomr.errors import UsageError


def test_seeds_replace_repeats(tmp_path, capsys):
    (tmp_path / "seeded.py").write_text("import aiomr\njob = aiomr.Job(lambda line: [(line, 1)], aiomr.Sum())\n")
    (tmp_path / "in.txt").write_text("a\nb\n")
    command = [f"{tmp_path}/seeded.py:job", f"{tmp_path}/in.txt", "--backend", "inline", "--vary", "combine=yes,no"]
    for seeds in ("2", "3,5"):
        assert compare.main([*command, "--seeds", seeds]) == 0
        assert "2 runs each" in capsys.readouterr().out
    with pytest.raises(UsageError, match="not both"):
        compare.main([*command, "--seeds", "2", "--repeats", "2"])
    with pytest.raises(UsageError, match="different seeds"):
        compare.main([*command, "--seeds", "3,3"])
    with pytest.raises(SystemExit):
        compare.main([*command, "--seeds", "many"])
    assert "give a number of seeds" in capsys.readouterr().err
