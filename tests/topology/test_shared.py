"""Real servers' files, which are kept outside the repository, against their known answers."""

import json

from case import ROOT, main, skip
from harness import Case, nearest, uses

SHARED = ROOT.parent / "shared" / "topologies"


class Shared(Case):
    def test_xml(self):
        answers = json.loads((SHARED / "expected.json").read_text())
        self.assertTrue(answers)
        for name, answer in answers.items():
            with self.subTest(name):
                host = self.host("--file", SHARED / name)
                self.assertEqual(len(host["gpus"]), answer["gpus"])
                self.assertEqual(len(host["nics"]), answer["nics"])
                found = {gpu["bus_id"]: gpu["nearest"] for gpu in host["gpus"]}
                if "nearest" in answer:
                    self.assertEqual(found, answer["nearest"])
                for gpu in host["gpus"]:
                    self.assertLessEqual(set(gpu["assigned"]), set(gpu["nearest"]["nics"]))
                    self.assertEqual(bool(gpu["assigned"]), bool(host["nics"]))
                self.check_round_trip("--file", SHARED / name)

    def test_nvidia_smi(self):
        answers = {
            "raw-nic-legend.txt": (["PXB"] * 8, [[n] for n in (0, 3, 4, 5, 6, 9, 10, 11)]),
            "pasted-spaces.txt": (["PIX", "PIX", "PIX", "NODE"], [[5], [5], [2], [2]]),
            "old-mlx5-headers.txt": (["PIX", "PXB", "PIX", "PHB"], [[0, 1], [0, 1], [2], [2]]),
        }
        for name, (paths, nics) in answers.items():
            with self.subTest(name):
                host = self.host("--file", SHARED / "nvidia-smi" / name)
                self.assertEqual(nearest(host), paths)
                self.assertEqual(
                    [gpu["nearest"]["nics"] for gpu in host["gpus"]],
                    [[f"mlx5_{n}" for n in each] for each in nics],
                )
                self.check_round_trip("--file", SHARED / "nvidia-smi" / name)

    def test_ties_are_spread(self):
        for name, share in {
            "nccl/azure-ndv4.xml": 1,
            "nccl/rccl-8p-940vm.xml": 1,
            "hwloc/aws-p5en.xml": 2,
        }.items():
            host = self.host("--file", SHARED / name)
            taken = [nic for gpu in host["gpus"] for nic in gpu["assigned"]]
            self.assertEqual(sorted(taken), sorted(nic["id"] for nic in host["nics"]))
            self.assertEqual({len(each) for each in uses(host)}, {share})

    def test_gpu_links(self):
        for name, kind, peers, count in [
            ("nccl/oci-h100.xml", "nvlink", 7, 18),
            ("nccl/rccl-8p-940.xml", "xgmi", 7, 1),
            ("nccl/rccl-8p-ts1.xml", "xgmi", 2, 1),
            ("hwloc/dgx2-v3.xml", "nvlink", 15, 6),
            ("nvidia-smi/raw-nic-legend.txt", "nvlink", 7, 18),
        ]:
            for gpu in self.host(SHARED / name)["gpus"]:
                self.assertEqual([peer["count"] for peer in gpu[kind]["peers"]], [count] * peers)

    def test_one_machine_in_two_formats(self):
        self.gdactl("topology", "diff", SHARED / "nccl/aws-p4d.xml", SHARED / "hwloc/aws-p4d.xml")

    def test_a_file_with_no_classes_says_so(self):
        self.assertIn("9 PCI devices", self.show("--file", SHARED / "nccl/aws-g5.xml").stderr)


if __name__ == "__main__":
    if not SHARED.is_dir():
        skip("../shared/topologies is absent")
    main()
