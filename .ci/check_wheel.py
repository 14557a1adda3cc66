"""Run with an installed wheel's Python, outside the checkout: is it whole, and does it work?"""

import importlib.util
import subprocess
import sys
from pathlib import Path

import cellkeep

checkout, installed = Path(sys.argv[1]), Path(cellkeep.__file__).parent
assert checkout not in installed.parents

tracked = subprocess.check_output(["git", "ls-files"], cwd=checkout, text=True).splitlines()
for name in tracked:
    if name.split("/")[0] in ("cellkeep", "actors", "store_sqlite", "transport"):
        assert (installed / name.removeprefix("cellkeep/")).exists(), f"the wheel lacks {name}"

for name in ("actors", "anthropic", "mcp", "pydantic", "redis", "psycopg", "prometheus_client"):
    assert importlib.util.find_spec(name) is None, f"the core install brought {name}"

command = str(Path(sys.executable).with_name("cellkeep"))
with subprocess.Popen([command, "demo", "--port", "0"], stdout=subprocess.PIPE, text=True) as demo:
    try:
        url = demo.stdout.readline().split()[-1]
        shown = subprocess.check_output([command, "chat", url], input="add 2 and 3\n", text=True)
    finally:
        demo.terminate()
assert "[add -> 5]" in shown, shown
print("The wheel is whole, and its demo answers through a tool call.")
