"""What `fednode serve` changes in its own process."""

import subprocess
import sys

PROGRAM = """
import gc, weakref
from fednode.daemon.process_tuning import tune_process

class Circle:
    def __init__(self):
        self.itself = self

gc.disable()
loaded, garbage = Circle(), weakref.ref(Circle())
tune_process()
assert garbage() is None, "garbage was kept for good"
later = Circle()
walked = set(map(id, gc.get_objects()))
assert id(loaded) not in walked and id(later) in walked
"""


def test_a_collection_passes_over_what_was_loaded_before_serving():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
