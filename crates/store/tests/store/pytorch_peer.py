"""PyTorch's side of the store tests: `serve PORT LIBUV`, or `use OPEN_PORT PROTECTED_PORT`."""

import sys
import threading
import time
from datetime import timedelta

import torch.distributed as dist

LONG = timedelta(seconds=60)


def serve(port, libuv):
    store = dist.TCPStore(
        "127.0.0.1", port, world_size=2, is_master=True, timeout=LONG, use_libuv=bool(libuv)
    )
    store.set("from python", "hello")
    print(store.get("from rust").decode(), flush=True)
    time.sleep(120)


def client(port):
    return dist.TCPStore("127.0.0.1", port, timeout=LONG)


def observe(port):
    """Makes every kind of request, and returns what came back."""
    root, other = client(port), client(port)
    store = dist.PrefixStore("p", root)
    before = root.num_keys()
    store.set("a", b"\x00\xff")
    store.append("a", "tail")
    store.append("new", "x")
    store.multi_set(["b", "c"], ["", "3"])
    seen = [store.multi_get(["a", "b", "c", "new"]), store.add("c", 4), store.add("d", -1)]
    for key, expected in [("e", "other"), ("e", ""), ("e", "other"), ("e", "mine"), ("b", "")]:
        seen.append(store.compare_set(key, expected, "mine" + expected))
    seen += [store.check(["a", "b"]), store.check(["a", "absent"])]
    seen += [store.delete_key("a"), store.delete_key("a"), root.num_keys() - before]
    seen.append(sorted(key for key in root.list_keys() if key.startswith("p/")))
    for item in "12":
        store.queue_push("q", item)
    seen += [store.queue_len("q"), store.check(["q"]), store.queue_pop("q"), store.queue_pop("q")]
    seen += [store.queue_len("q"), store.check(["q"])]
    try:
        store.wait(["late"], timedelta(milliseconds=50))
    except dist.DistStoreError:
        seen.append("timed out")

    def second():
        other.set("p/late", "at last")
        other.barrier("gate", 2, LONG)

    thread = threading.Timer(0.1, second)
    thread.start()
    seen.append(store.get("late"))
    root.barrier("gate", 2, LONG)
    thread.join()
    return [*seen, root.get("gate")]


def use(open_port, protected_port):
    reference = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=LONG)
    expected = observe(reference.port)
    for port in (open_port, protected_port):
        seen = observe(port)
        assert seen == expected, f"ours gave {seen}, but PyTorch's own gives {expected}"
        store = client(port)
        assert store.check(["from rust"]) == (port == open_port)
        store.set("from python", "hello back")
        assert store.get("from python") == b"hello back"


if __name__ == "__main__":
    {"serve": serve, "use": use}[sys.argv[1]](*map(int, sys.argv[2:]))
