import os
import subprocess
import sys
from pathlib import Path

OPTIONAL = {"PIL", "matplotlib", "mpi4py", "pyarrow", "torch", "triton", "xdsl"}
SLOW_TO_IMPORT = {"scipy", "zarr", "lmdb", "tqdm", *OPTIONAL}


def output_of(source, **variables):
    command = [sys.executable, "-c", source]
    return subprocess.check_output(command, env=os.environ | variables, text=True).split()


def test_importing_loads_no_large_library():
    modules = output_of("import sys, tiga; print(*sys.modules)")
    assert "tiga" in modules
    assert SLOW_TO_IMPORT.isdisjoint(modules)


def test_a_new_process_compiles_nothing_that_an_earlier_one_did(tmp_path):
    source = "import tiga; print((tiga.arange(9.0) * 3).realize().execution['cache_hit'])"
    hits = [output_of(source, TIGA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert hits == [["False"], ["True"]]


def test_the_demo_runs_the_two_commands(tmp_path):
    demo = Path(__file__).parents[1] / "examples" / "demo.py"
    command = [sys.executable, demo, "--edges", "100000", "--memory", "2MiB"]
    ranking = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()[-10:]
    assert ranking[0].split()[0] == "1000000"
    assert not list(tmp_path.iterdir())


def test_a_process_traces_its_first_call_to_the_same_kernel_as_its_second():
    source = (
        "import tiga as tg\n"
        "class Sum(tg.MessagePassing):\n"
        "    def edge(self, src, dst, edge): return src.x\n"
        "layer = Sum()\n"
        "for _ in range(2): layer(tg.Graph.dense(2), {'x': tg.ones(2)}, {})\n"
        "print(layer.cache_info['variants'])"
    )
    assert output_of(source) == ["1"]
