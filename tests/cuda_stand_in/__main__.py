import os
import subprocess
import sys
import tempfile

from tests import cuda_stand_in

if len(sys.argv) < 2:
    sys.exit(cuda_stand_in.__doc__)
with tempfile.NamedTemporaryFile(prefix="cuda-stand-in-") as log:
    environment = os.environ | cuda_stand_in.environment() | {cuda_stand_in.LOG: log.name}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    sys.exit(subprocess.call(sys.argv[1:], env=environment))
