"""Each of the doctor's checks on a healthy machine, a faulty one, and one that hides the facts."""

import json
import shutil

from case import main
from harness import Case
from machine import AMD_GPU, GPU, GPUS, NAMES, NICS, Machine, bridge_config, server

IDS = "memlock acs iommu peer-memory gpu-doorbell port-state port-rate pcie-link roce-gid mtu"


class Doctor(Case):
    def start(self, gpu=GPU):
        self.machine = server(self.fresh(), gpu)
        return self.machine

    def remove(self, path):
        path = self.machine.root / path
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    def expect(self, check=None, status="finding", detail="", path="direct", reason="", args=()):
        """The one check has this status, and all the others are fine."""
        code = 1 if check and status == "finding" else 0
        done = self.gdactl(
            "doctor", "--sysroot", self.machine.root, "--format=json", *args, status=code
        )
        report = json.loads(done.stdout)
        checks = {each["id"]: each for each in report["checks"]}
        self.assertEqual(
            {name: each["status"] for name, each in checks.items()},
            {name: status if name == check else "fine" for name in IDS.split()},
        )
        if check:
            self.assertIn(detail, checks[check]["detail"])
            self.assertTrue(checks[check]["remedy"] or status != "finding")
        self.assertEqual(report["path"]["between_hosts"], path)
        self.assertIn(reason, report["path"]["reason"])
        return checks.get(check)

    def test_healthy_and_untouched(self):
        root = self.start().root
        before = {path: path.lstat().st_mtime_ns for path in root.rglob("*")}
        self.expect()
        lines = self.gdactl("doctor", "--sysroot", root).stdout.splitlines()
        self.assertRegex(lines[-1], "mapped within the host and direct between")
        self.assertFalse([line for line in lines if "does not apply" in line])
        self.assertEqual({path: path.lstat().st_mtime_ns for path in root.rglob("*")}, before)

    def test_nothing_to_check(self):
        self.machine = Machine(self.fresh())
        self.expect(path="tcp")

    def test_memlock(self):
        self.start().put("proc/self/limits", "Max locked memory   65536   unlimited   bytes")
        self.expect("memlock", detail="64 KiB", reason="the memlock finding may rule it out")
        table = self.gdactl("doctor", "--sysroot", self.machine.root, status=1).stdout
        self.assertRegex(table, r"memlock +FINDING.*\n +Remedy: ")
        self.remove("proc/self/limits")
        self.expect("memlock", "unknown")

    def test_acs(self):
        self.start().set("0000:10:01.0", config=bridge_config(0x10, 0x11, 0x14, acs=0x1D))
        self.machine.set("0000:22:01.0", config=bridge_config(0x22, 0x24, 0x24, acs=0x01))
        self.expect()  # A root port is not between them, and source validation redirects nothing.
        self.machine.set("0000:22:01.0", config=bridge_config(0x22, 0x24, 0x24, acs=0x1D))
        self.expect("acs", detail="0000:22:01.0")
        self.machine.set("0000:22:01.0", config=bridge_config(0x22, 0x24, 0x24, acs=0x1D)[:64])
        self.expect("acs", "unknown")  # as it is without root

    def test_iommu(self):
        self.start().put("sys/kernel/iommu_groups/7/type", "identity")
        self.machine.link(f"sys/bus/pci/devices/{NICS[1]}/iommu_group", "sys/kernel/iommu_groups/7")
        self.expect()
        self.machine.put("sys/kernel/iommu_groups/7/type", "DMA-FQ")
        self.expect("iommu", detail="mlx5_2")
        self.remove("sys/kernel/iommu_groups/7/type")
        self.expect("iommu", "unknown")

    def test_peer_memory_of_nvidia(self):
        self.start().put("proc/sys/kernel/osrelease", "5.4.0")
        self.expect("peer-memory", detail="predates", path="verbs")
        self.machine.put(
            "proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module"
        )
        self.expect("peer-memory", detail="closed", path="verbs")
        self.remove("proc/driver/nvidia/version")
        self.expect("peer-memory", "unknown", reason="verbs if")
        self.machine.put("sys/module/nvidia_peermem/version", "570.1")
        self.expect()

    def test_peer_memory_of_amd(self):
        self.start(AMD_GPU).put("sys/module/amdgpu/version", "6.10")
        self.expect("peer-memory", "unknown", reason="verbs if")
        config = "CONFIG_PCI_P2PDMA=y\n%sCONFIG_DMABUF_MOVE_NOTIFY=y"
        self.machine.put("boot/config-6.8.0-31-generic", config % "")
        self.expect()
        self.machine.put("boot/config-6.8.0-31-generic", config % "# ")
        self.expect("peer-memory", path="verbs")
        self.machine.put("sys/kernel/mm/memory_peers/amdkfd/version", "1.0")
        self.expect()

    def test_doorbell(self):
        self.start()
        for value in "", "PeerMappingOverride=0;":
            self.machine.put("proc/driver/nvidia/params", f'RegistryDwords: "{value}"')
            self.expect("gpu-doorbell", reason="a CPU thread will ring")
        self.remove("proc/driver/nvidia/params")
        self.expect("gpu-doorbell", "unknown")

    def test_port_state(self):
        self.start().set_port("mlx5_10", state="2: INIT")
        remedy = self.expect("port-state", detail="mlx5_10:1 is init")["remedy"]
        self.assertRegex(remedy, "^Start a subnet manager[^.]*.$")
        self.expect(args=["--nics", "^mlx5_10"])
        self.machine.set_port("mlx5_2", state="1: DOWN")
        self.assertRegex(self.expect("port-state")["remedy"], "cable.*subnet manager")
        for name in NAMES:
            self.machine.set_port(name, state="1: DOWN")
        self.expect("port-state", detail="mlx5_11:1 is down", path="tcp")

    def test_a_card_with_no_driver(self):
        self.start().device("0000:00:05.0", (0x020700, 0x15B3, 0x1021), 0)
        self.expect("port-state", detail="0000:00:05.0:1 is unbound")

    def test_a_nic_on_the_other_socket(self):
        args = "--sysroot", self.start().root, "--nics", ",".join(NAMES[:2])
        table = self.gdactl("doctor", *args, status=1).stdout
        self.assertRegex(table, r"nic-distance +FINDING +GPU2 uses .*; GPU3 uses .*\n.*gpudirect")

    def test_port_rate(self):
        self.start().set_port("mlx5_2", rate="100 Gb/sec (1X NDR)")
        self.expect("port-rate", detail="mlx5_2:1 runs at 100 Gb/s")

    def test_pcie_link(self):
        self.start().set(GPUS[1], current_link_speed="2.5 GT/s PCIe")
        self.expect("pcie-link", "unknown", "GPU1")  # It may be idle.
        self.machine.set(GPUS[1], current_link_width=8)
        self.expect(
            "pcie-link", detail="GPU1 runs at 2 GB/s (Gen1 x8) and is rated for 63 GB/s (Gen5 x16)"
        )
        self.machine.set(NICS[0], current_link_speed="16.0 GT/s PCIe")
        self.machine.set("0000:12:01.0", max_link_speed="16.0 GT/s PCIe")
        self.expect("pcie-link", detail="in a slot that offers 31.5 GB/s (Gen4 x16)")
        self.machine.set("0000:91:00.0", current_link_width=4)
        self.expect("pcie-link", detail="switch 0000:91:00.0")

    def test_a_link_with_no_rating(self):
        self.start()
        self.remove(f"sys/bus/pci/devices/{NICS[0]}/max_link_speed")
        self.expect("pcie-link", "unknown", "mlx5_1 reports no rated speed")

    def test_roce_gid(self):
        self.start().set_port("mlx5_2", **{"gids/5": "2001:0db8" + ":0001" * 6})
        self.expect()
        self.machine.set_port("mlx5_2", **{"gids/5": "0000:0000:0000:0000:0000:ffff:a9fe:0001"})
        self.expect("roce-gid", detail="mlx5_2:1", reason="roce-gid finding")
        self.remove("sys/class/infiniband/mlx5_2/ports/1/gid_attrs")
        self.expect("roce-gid", "unknown")

    def test_mtu(self):
        self.start().put("sys/class/net/net-mlx5_2/mtu", 4200)
        self.expect()  # RDMA packets are 4096 bytes either way.
        self.machine.put("sys/class/net/net-mlx5_2/mtu", 1500)
        self.expect("mtu", detail="mlx5_2:1 has an RDMA MTU of 1024 and mlx5_1:1 of 4096")
        for name in NAMES:
            self.machine.set_port(name, link_layer="InfiniBand")
        self.expect("mtu", "unknown")


if __name__ == "__main__":
    main()
