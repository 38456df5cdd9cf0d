"""One node's launcher for `dist_rs.ray`, as a child of an actor, which it does not outlive.

Its arguments are a pipe that the actor holds open, a file for its outcome, and `launch`'s arguments.
"""

import json
import os
import pickle
import sys
import threading

from . import Error, _native
from ._distctl import restore_signals


def main() -> None:
    pipe, outcome = map(int, sys.argv[1:3])
    restore_signals()

    def end_with_actor() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=end_with_actor, daemon=True).start()
    try:
        command, ranks, node, master = json.loads(sys.argv[3])
        peer, status, summary = _native.launch(command, ranks, tuple(node), tuple(master))
        failure = Error(summary, "Remote", peer) if status else None
    except Error as error:
        failure = error
    with open(outcome, "wb") as file:
        pickle.dump(failure, file)


if __name__ == "__main__":
    main()
