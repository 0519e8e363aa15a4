"""The package works from a wheel, away from the checkout."""

import os
import subprocess
import sys
import zipfile

from support.helpers import ROOT, run_script

import aiomr


def test_the_wheel_runs_a_job_on_its_own(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(tmp_path / f"aiomr-{aiomr.__version__}-py3-none-any.whl") as wheel:
        assert "aiomr/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    program = """
        import aiomr
        assert all(getattr(aiomr, name) for name in aiomr.__all__)
        result = aiomr.run_sync(aiomr.Job(lambda _: [(aiomr.__file__, 1)], aiomr.Sum()), aiomr.items([1, 2]), workers=1)
        assert result.report().html
        print(*next(iter(result)))
    """
    out, _ = run_script(tmp_path, program, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert out == f"{tmp_path}/site/aiomr/__init__.py 2\n"
