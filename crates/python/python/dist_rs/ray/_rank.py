"""A rank that runs a function. Its arguments are a file with the call, and one for each rank's result."""

import mmap
import os
import sys
import traceback
from contextlib import suppress

from ray import cloudpickle


def main() -> None:
    call, *results = map(int, sys.argv[1:])
    with open(results[int(os.environ["LOCAL_RANK"])], "wb") as result:
        try:
            function, arguments = cloudpickle.loads(mmap.mmap(call, 0, prot=mmap.PROT_READ))
            result.write(cloudpickle.dumps(function(*arguments)))
        except Exception as error:  # noqa: BLE001 (the caller gets it)
            traceback.print_exc()
            with suppress(Exception):
                result.write(cloudpickle.dumps(error))
            result.flush()
            sys.stdout.flush()
            # At once, or a rank that only notices this one leave could fail first.
            os._exit(1)


if __name__ == "__main__":
    main()
