"""Runs gdactl for the topology tests. Each test file is run as: FILE GDACTL [PROBE NVML]."""

import json

from case import ROOT, ProgramCase

FILES = ROOT / "tests/topology/files"


def uses(host):
    """The names of each GPU's NICs."""
    names = {nic["id"]: nic["name"] for nic in host["nics"]}
    return [[names[nic] for nic in gpu["assigned"]] for gpu in host["gpus"]]


def nearest(host):
    return [gpu["nearest"]["path"] for gpu in host["gpus"]]


class Case(ProgramCase):
    made = 0

    def fresh(self):
        self.made += 1
        return self.scratch / str(self.made)

    def write(self, content):
        path = self.fresh()
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def show(self, *args, **more):
        return self.gdactl("topology", "show", *args, **more)

    def hosts(self, *args, **more):
        document = json.loads(self.show("--format", "json", *args, **more).stdout)
        self.assertEqual(document["version"], 1)
        return document["hosts"]

    def host(self, *args, **more):
        (only,) = self.hosts(*args, **more)
        return only

    def read(self, content, *args):
        return self.host("--file", self.write(content), *args)

    def edit(self, text, old, new):
        self.assertIn(old, text)
        return text.replace(old, new)

    def check_round_trip(self, *args):
        written = self.show("--format", "yaml", *args).stdout
        path = self.write(written)
        self.assertEqual(self.hosts("--file", path), self.hosts(*args))
        self.assertEqual(self.show("--file", path, "--format", "yaml").stdout, written)
        return written
