"""Runs `gdactl bench`, and reads its table and its JSON."""

import json
import re
import subprocess

import jsonschema
from case import ENV, GDACTL, ROOT, ProgramCase

SCHEMA = json.loads((ROOT / "schemas/result.schema.json").read_text())
ONE_SIDED = ("put", "get", "accumulate", "put_signal", "packet")
HELP = subprocess.check_output([GDACTL, "bench", "--help"], env=ENV, text=True)
OPERATIONS = re.findall(r"\w+", HELP.split("One of:")[1].split("\n\n")[0])
ON_TOKENS = ("dispatch", "combine", "all_reduce_norm")
CHECKED = [operation for operation in OPERATIONS if operation != "barrier"]
TYPES = "int8 uint8 int32 uint32 int64 uint64 half float double bfloat16 f8e4m3 f8e5m2".split()
REDUCTIONS = "sum prod max min avg mulsum".split()


def rows(table):
    return [line.split() for line in table.splitlines() if not line.startswith("#")]


def wrong(result):
    """The wrong elements of each placement."""
    placements = [result[key] for key in ("out_of_place", "in_place") if result.get(key)]
    return [each["nwrong"] for each in placements or [result]]


class Case(ProgramCase):
    memory = "host"

    def bench(self, words, *args, **more):
        return self.gdactl("bench", "--memory", self.memory, *words.split(), *args, **more)

    def parse(self, text):
        document = json.loads(text)
        jsonschema.validate(document, SCHEMA, jsonschema.Draft7Validator)
        return document

    def document(self, words, *args, **more):
        return self.parse(self.bench(words, *args, "--format", "json", **more).stdout)

    def checked(self, words, count):
        """A run that gives `count` rows, each timed and with nothing wrong."""
        document = self.document(words)
        self.assertEqual(len(document["results"]), count)
        for result in document["results"]:
            self.assertEqual(set(wrong(result)), {0})
            self.assertGreater(result.get("out_of_place", result)["time"], 0)
        self.assertEqual(document["out_of_bounds"], {"count": 0, "okay": True})
        self.assertEqual(document["config"]["memory"], self.memory)
        return document

    def check_types_and_reductions(self, flags):
        document = self.checked(f"reduce_scatter -d all -o all -n 1 {flags}", 72)
        self.assertEqual(
            [(result["type"], result["redop"]) for result in document["results"]],
            [(kind, reduction) for kind in TYPES for reduction in REDUCTIONS],
        )
