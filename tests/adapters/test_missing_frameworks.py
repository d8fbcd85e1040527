import subprocess
import sys

EXTRAS_BY_ATTRIBUTE = {
    "torch": "torch",
    "transformers": "transformers",
    "lightning": "lightning",
    "optax": "optax",
    "keras": "keras",
    "snapshots.TransformersSnapshots": "transformers",
    "snapshots.LightningSnapshots": "lightning",
    "snapshots.TreeSnapshots": "optax",
    "snapshots.KerasSnapshots": "keras",
}
SCRIPT = """
import operator, sys, lrkit
sys.modules.update(dict.fromkeys(["torch", "transformers", "lightning", "jax", "optax", "keras"]))
for name in sys.argv[1:]:
    try:
        operator.attrgetter(name)(lrkit)
    except ImportError as error:
        print(error)
"""


def test_missing_framework_error_names_the_extra():
    command = [sys.executable, "-c", SCRIPT, *EXTRAS_BY_ATTRIBUTE]
    messages = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    for message, extra in zip(messages, EXTRAS_BY_ATTRIBUTE.values(), strict=True):
        assert "pip install" in message
        assert f"[{extra}]" in message
