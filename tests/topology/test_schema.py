"""The schema and the loader must accept and refuse the same files."""

import json
import re

from case import ROOT, main, skip
from harness import FILES, Case

try:
    import jsonschema
    import yaml
except ImportError as error:
    skip(f"Python's {error.name} module is not installed")

SCHEMA = json.loads((ROOT / "schemas/topology.schema.json").read_text())

# Where each kind of map goes in a file, and the least that it must hold.
PLACES = {
    "host": lambda keys: {"hosts": [keys]},
    "numa_node": lambda keys: {"numa": [keys]},
    "bridge": lambda keys: {"numa": [{"bridges": [keys]}]},
    "switch": lambda keys: {"switches": [keys]},
    "gpu": lambda keys: {"gpus": [{"index": 0, **keys}], "nics": ["a"]},
    "nic": lambda keys: {"nics": [{"bus_id": "1:0.0", **keys}]},
    "nic_port": lambda keys: {"nics": [{"bus_id": "1:0.0", "ports": [keys]}]},
}

# Every key is tried with every one of these.
VALUES = [
    *[None, -2, -1, 0, 1, 33, 256, 2.5, "", "7", "-1", "yes", "x", "n[1-2]", "n[1", "0-3,8"],
    *["0000:1B:00.0", "10de:2330", "Active", "ethernet", "16 GT/s", "400Gb/s", "GPU1"],
    *[[], ["x"], [3], [{}], [[]], {}, {"a": "PIX"}, {"a": "near"}, {"0": "x"}, {"0": []}],
    *[{"switches": 18, "others": "unknown"}, {"switches": 128}, {"up": 1}],
]

FILES_AND_VERDICTS = [
    ("{version: 1, pins: {0: [a, b, c, d]}}", True),
    ("{version: '1', templates: [1, {a: b}], name: a}", True),
    ("{version: 2, name: a}", False),
    ("{version: 0, name: a}", False),
    ("{version: 1}", False),
    ("{hosts: []}", False),
    ("{hosts: [{}], name: a}", False),
    ("{pins: {0: [a, b, c, d, e]}}", False),
    ("{pins: {0: 'a,b, c d'}}", True),
    ("{pins: {0: 'a,b,c,d,e'}}", False),
    ("{pins: {0: [a, a]}}", False),
    ("{pins: {first: a}}", False),
    ("{pins: {GPU-f3e53d36c58cfce0: a}}", True),
    ("{pins: {GPU-f3e5: a}}", False),
    ("{gpus: [{index: 0, xgmi: {GPU1: 2, '1:0.0': unknown}}, 1, '1:0.0']}", True),
    ("{gpus: [{index: 0, xgmi: {}, nvlink: {}}]}", False),
    ("{gpus: [{index: 0, nvlink: {down: unknown}}]}", False),
    ("{gpus: [{model: x}]}", False),
    ("{nics: [{rate: 1}]}", False),
    ("{nics: [{name: a, ports: [{name: b}]}]}", False),
    ("[a]", False),
]


class Schema(Case):
    def verdicts(self, texts):
        """Checks that the two agree, and returns what they say."""
        jsonschema.Draft7Validator.check_schema(SCHEMA)
        validator = jsonschema.Draft7Validator(SCHEMA)
        paths = [self.write(text) for text in texts]
        by_schema = [
            validator.is_valid(
                json.loads(text if text[:2] == '{"' else json.dumps(yaml.safe_load(text)))
            )
            for text in texts
        ]
        done = self.gdactl("validate", "--format=json", *paths, status=0 if all(by_schema) else 2)
        files = json.loads(done.stdout)["files"]
        differing = [
            (text, file["error"])
            for text, valid, file in zip(texts, by_schema, files, strict=True)
            if valid != file["valid"]
        ]
        self.assertEqual(differing, [])
        return by_schema

    def test_every_key_with_every_value(self):
        for kind, place in PLACES.items():
            keys = SCHEMA["definitions"][kind]["properties"]
            texts = [json.dumps(place({key: value})) for key in keys for value in VALUES]
            verdicts = self.verdicts(texts)
            for n, key in enumerate(keys):
                own = verdicts[n * len(VALUES) : (n + 1) * len(VALUES)]
                self.assertEqual(set(own), {True, False}, f"{kind}.{key}")

    def test_the_loader_has_no_other_keys(self):
        stray = {"something_else_altogether": 1}
        for kind, place in {**PLACES, "file": lambda keys: keys}.items():
            error = self.gdactl("validate", self.write(json.dumps(place(stray))), status=2).stderr
            self.assertEqual(
                set(error.split("its keys are ")[1].strip().split(", ")),
                set(SCHEMA["definitions"].get(kind, SCHEMA)["properties"]),
            )

    def test_whole_files(self):
        texts, verdicts = zip(*FILES_AND_VERDICTS, strict=True)
        self.assertEqual(self.verdicts(texts), list(verdicts))

    def test_what_gdactl_writes_and_the_manual_shows(self):
        texts = [self.show("--file", path, "--format=yaml").stdout for path in FILES.iterdir()]
        examples = re.findall(
            r"```yaml\n(.*?)```", (ROOT / "docs/topology.md").read_text(), re.DOTALL
        )
        self.assertTrue(examples)
        self.assertTrue(
            all(self.verdicts([(FILES / "cluster.yaml").read_text(), *texts, *examples]))
        )


if __name__ == "__main__":
    main()
