"""gdactl.nixl, called as vLLM's connector calls NIXL's agent.

usage: ENVIRONMENT/bin/python test_nixl.py ENVIRONMENT/bin/gdactl
"""

import importlib
import os
import select
import signal
import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor

import gdactl.nixl
import numpy
from case import main

os.environ["GDA_INTERFACE"] = "lo"
gdactl.nixl.install()
api, bindings = map(importlib.import_module, ("nixl._api", "nixl._bindings"))
BLOCKS, BLOCK = 16, 1024
SERVER = """
import gdactl.nixl, sys
agent = gdactl.nixl.nixl_agent("server")
print(agent.get_agent_metadata().hex(), flush=True)
sys.stdin.read()
"""


class Connector(unittest.TestCase):
    def start(self, name, fill=0, **settings):
        """An agent with two layers of blocks, each registered and described as one run."""
        config = api.nixl_agent_config(num_threads=4, capture_telemetry=True, **settings)
        config.sync_mode = api.nixl_thread_sync_t.NIXL_THREAD_SYNC_RW
        cache = numpy.arange(2 * BLOCKS * BLOCK, dtype="u4").reshape(2, BLOCKS, BLOCK) * fill
        self.addCleanup(cache.sum)  # so that it outlives the agent
        agent = self.enterContext(api.nixl_agent(name, config))
        ranges = [(layer.ctypes.data, layer.nbytes, 0, "") for layer in cache]
        agent.register_memory(agent.get_reg_descs(ranges, "DRAM"), backends=["UCX"])
        runs = [(layer.ctypes.data, 2 * BLOCK, 0, 4 * BLOCK, BLOCKS) for layer in cache]
        return agent, cache, numpy.array(runs, numpy.uint64)

    def finish(self, agent, handle):
        agent.transfer(handle)
        while (state := agent.check_xfer_state(handle)) == "PROC":
            os.sched_yield()
        self.assertEqual(state, "DONE")

    def test_a_decoder_reads_the_first_half_of_chosen_blocks(self):
        for path in ("mapped", "tcp"):
            producer, source, remote = self.start("producer", 3, path=path)
            consumer, cache, local = self.start("consumer")
            name = consumer.add_remote_agent(producer.get_agent_metadata())
            ours = consumer.prep_xfer_dlist("NIXL_INIT_AGENT", local, mem_type="DRAM")
            theirs = consumer.prep_xfer_dlist(name, remote, mem_type="DRAM")
            handle = consumer.make_prepped_xfer(
                "READ", ours, numpy.array([0, 15, 16]), theirs, [31, 2, 17], notif_msg=b"id:1"
            )
            self.finish(consumer, handle)
            wanted = numpy.zeros_like(cache)
            half = BLOCK // 2
            wanted[[0, 0, 1], [0, 15, 0], :half] = source[[1, 0, 1], [15, 2, 1], :half]
            self.assertTrue((cache == wanted).all())
            self.assertEqual(consumer.get_xfer_telemetry(handle)[3:], (6 * BLOCK, 3))
            self.assertEqual(consumer.query_xfer_backend(handle), path)
            consumer.release_xfer_handle(handle)
            consumer.release_dlist_handle(theirs)
            self.assertEqual(select.select([producer], [], [], 0)[0], [producer])
            consumer.send_notif(name, notif_msg=b"heart\0beat")
            consumer.remove_remote_agent(name)
            self.assertEqual(producer.get_new_notifs(), {"consumer": [b"id:1", b"heart\0beat"]})
            self.assertFalse(consumer.check_remote_metadata(name))

    def test_both_ends_learn_of_a_write_that_is_not_allowed(self):
        owner, *_ = self.start("owner", key="shared")
        writer, cache, _ = self.start("writer", 1, key="shared")
        weights = numpy.zeros(8, "u4")
        descs = owner.register_memory([(weights.ctypes.data, 32, 0, "")], "DRAM", access="r")
        name = writer.connect("127.0.0.1", owner.port)
        ours = writer.get_xfer_descs([(cache.ctypes.data, 32, 0)], "DRAM")
        handle = writer.initialize_xfer("WRITE", ours, descs, name, b"step 7")
        writer.transfer(handle)
        with self.assertRaisesRegex(gdactl.InvalidError, "does not let peers write"):
            writer.wait(handle)
        found = [event[:3] for event in owner.get_events()]
        self.assertEqual(found, [("joined", "writer", None), ("failed", "writer", b"step 7")])
        owner.deregister_memory(descs)
        owner.register_memory(descs)
        self.finish(writer, handle)
        self.assertEqual(weights.tolist(), list(range(8)))

    def test_a_stopped_peer_is_a_remote_disconnect(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        server = self.enterContext(subprocess.Popen([sys.executable, "-c", SERVER], **pipes))
        self.addCleanup(server.kill)
        agent, *_ = self.start("client", timeout=2)
        blob = bytes.fromhex(server.stdout.readline().decode())
        with ThreadPoolExecutor(4) as pool:
            self.assertEqual(set(pool.map(agent.add_remote_agent, [blob] * 4)), {"server"})
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        nothing = agent.get_xfer_descs([], "DRAM")
        handle = agent.initialize_xfer("READ", nothing, nothing, "server")
        agent.transfer(handle)
        self.assertEqual(agent.wait(handle, timeout=0.01), "PROC")
        with self.assertRaisesRegex(bindings.nixlRemoteDisconnectError, "not answered for 2 s"):
            agent.wait(handle)
        server.send_signal(signal.SIGCONT)
        agent.send_notif(agent.add_remote_agent(blob), b"again")

    def test_bad_arguments_harm_nothing(self):
        agent, cache, runs = self.start("alone")
        ours, theirs = (agent.prep_xfer_dlist(name, runs, "DRAM") for name in ("", "alone"))
        spare = numpy.zeros(8, "u1")
        overlapping = [(spare.ctypes.data, 8, 0, ""), (cache.ctypes.data, 8, 0, "")]
        for words, call, *args in [
            ("one of the 32", agent.make_prepped_xfer, "READ", ours, [32], theirs, [0]),
            ("one of the 32", agent.make_prepped_xfer, "READ", ours, [0], theirs, [-1]),
            ("has 2 entries", agent.make_prepped_xfer, "READ", ours, [0, 1], theirs, [0]),
            ("operation is", agent.make_prepped_xfer, "COPY", ours, [0], theirs, [0]),
            ("prepared as local", agent.make_prepped_xfer, "READ", theirs, [0], ours, [0]),
            ("no agent named", agent.send_notif, "nobody", b""),
            ("longer than", agent.send_notif, "alone", bytes(65537)),
            ("damaged", agent.add_remote_agent, bytes(512)),
            ("mem_type is", agent.register_memory, overlapping, "FILE"),
            ("overlap", agent.register_memory, overlapping, "DRAM"),
        ]:
            self.assertRaisesRegex(gdactl.InvalidError, words, call, *args)
        agent.register_memory(overlapping[:1], "DRAM")
        handle = agent.make_prepped_xfer("READ", ours, [0], theirs, [1])
        self.finish(agent, handle)
        agent.close()
        self.assertRaisesRegex(gdactl.InvalidError, "closed", agent.transfer, handle)


if __name__ == "__main__":
    main()
