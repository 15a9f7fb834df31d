"""Makes up the /sys and /proc of a GPU server, laid out as Linux does."""

import os
import struct

GPU = (0x030200, 0x10DE, 0x2330)
AMD_GPU = (0x120000, 0x1002, 0x74A1)
CONNECTX = (0x020000, 0x15B3, 0x1021)
BRIDGE = (0x060400, 0x1000, 0xC030)
GPUS = ["0000:13:00.0", "0000:23:00.0", "0000:93:00.0", "0000:a3:00.0"]
NICS = ["0000:14:00.0", "0000:24:00.0", "0000:94:00.0", "0000:a4:00.0"]
NAMES = ["mlx5_1", "mlx5_2", "mlx5_10", "mlx5_11"]


def uuid(index):
    return f"GPU-{index}{index}ab0000-1111-2222-3333-444444444444"


def bridge_config(bus, first, last, acs=0):
    """A bridge's header, then error reporting and ACS as extended capabilities."""
    config = bytearray(4096)
    config[0x0E] = 1
    config[0x18:0x1B] = bus, first, last
    struct.pack_into("<I", config, 0x100, 0x170 << 20 | 0x10001)
    struct.pack_into("<IHH", config, 0x170, 0x1000D, 0x1F, acs)
    return bytes(config)


class Machine:
    """Two NUMA nodes of four CPUs, with nothing on their buses."""

    def __init__(self, root):
        self.root = root
        self.put("proc/sys/kernel/hostname", "node01.example.org")
        self.put("proc/sys/kernel/osrelease", "6.8.0-31-generic")
        self.put("proc/self/limits", "Max locked memory         unlimited   unlimited   bytes")
        self.put("sys/devices/system/cpu/online", "0-7")
        self.put("sys/devices/system/node/online", "0-1")
        for cpu in range(8):
            folder = f"sys/devices/system/cpu/cpu{cpu}/topology"
            self.put(f"{folder}/thread_siblings", f"{1 << cpu:x}")
            self.put(f"{folder}/core_siblings", "f0" if cpu // 4 else "0f")
            self.put(f"{folder}/physical_package_id", cpu // 4)
        for node, mask in enumerate(["0f", "f0"]):
            self.put(f"sys/devices/system/node/node{node}/cpumap", mask)

    def put(self, path, content):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())

    def link(self, path, target):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(self.root / target, path.parent.resolve()))

    def set(self, bus_id, **files):
        for name, content in files.items():
            self.put(f"sys/bus/pci/devices/{bus_id}/{name}", content)

    def set_port(self, name, port=1, **files):
        for file, content in files.items():
            self.put(f"sys/class/infiniband/{name}/ports/{port}/{file}", content)

    def device(self, bus_id, ids, numa, parent=None):
        """Returns its folder. With no parent it hangs from a host bridge."""
        folder = f"{parent or 'sys/devices/pci' + bus_id.rsplit(':', 1)[0]}/{bus_id}"
        for name, value in zip(["class", "vendor", "device"], ids, strict=True):
            self.put(f"{folder}/{name}", hex(value))
        self.link(f"sys/bus/pci/devices/{bus_id}", folder)
        mask, cpus = [("0f", "0-3"), ("f0", "4-7"), ("ff", "0-7")][numa]
        self.set(bus_id, numa_node=numa, local_cpus=mask, local_cpulist=cpus)
        for which in "current", "max":
            self.set(bus_id, **{f"{which}_link_speed": "32.0 GT/s PCIe", f"{which}_link_width": 16})
        return folder

    def bridge(self, bus, slot, first, last, numa, parent=None):
        folder = self.device(f"0000:{bus:02x}:{slot:02x}.0", BRIDGE, numa, parent)
        self.put(f"{folder}/config", bridge_config(bus, first, last))
        return folder

    def interface(self, folder, name):
        for file, content in {"mtu": 9000, "operstate": "up", "type": 1, "speed": 1000}.items():
            self.put(f"{folder}/net/{name}/{file}", content)
        self.link(f"sys/class/net/{name}", f"{folder}/net/{name}")

    def rdma(self, folder, name):
        """A healthy RoCE device, whose GID table has a hole."""
        self.put(f"{folder}/infiniband/{name}/node_guid", "aaaa:bbbb:cccc:dddd")
        self.link(f"sys/class/infiniband/{name}", f"{folder}/infiniband/{name}")
        self.link(f"{folder}/infiniband/{name}/device", folder)
        self.interface(folder, f"net-{name}")
        self.set_port(name, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", link_layer="Ethernet")
        ipv4 = "0000:0000:0000:0000:0000:ffff:c000:0201"
        gids = {1: ("fe80" + ":0001" * 7, "RoCE v2"), 4: (ipv4, "IB/RoCE v1"), 5: (ipv4, "RoCE v2")}
        for index, (gid, kind) in gids.items():
            self.set_port(name, **{f"gids/{index}": gid, f"gid_attrs/types/{index}": kind})
        self.set_port(name, **{"gids/2": ":".join(["0000"] * 8)})


def server(root, gpu=GPU):
    """A healthy server: four switches, each with a GPU and a NIC, and what is neither."""
    machine = Machine(root)
    for index, bus in enumerate([0x10, 0x20, 0x90, 0xA0]):
        numa = index // 2
        port = machine.bridge(bus, 1, bus + 1, bus + 4, numa)
        switch = machine.bridge(bus + 1, 0, bus + 2, bus + 4, numa, port)
        slots = [machine.bridge(bus + 2, n, bus + 3 + n, bus + 3 + n, numa, switch) for n in (0, 1)]
        machine.device(GPUS[index], gpu, numa, slots[0])
        machine.rdma(machine.device(NICS[index], CONNECTX, numa, slots[1]), NAMES[index])
        machine.put(
            f"proc/driver/nvidia/gpus/{GPUS[index]}/information",
            f"Model: \t\t NVIDIA H100\nIRQ:   \t\t 16\nGPU UUID: \t {uuid(index)}",
        )
    machine.device("0000:00:02.0", (0x030000, 0x1A03, 0x2000), 0)  # the BMC's VGA
    machine.device("0000:00:03.0", (0x068000, 0x10DE, 0x22A3), 0)  # an NVSwitch
    machine.interface(machine.device("0000:00:04.0", (0x020000, 0x8086, 0x1521), 0), "eno1")
    machine.interface("sys/devices/virtual", "veth0")
    machine.put("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module 570.1")
    machine.put(
        "proc/driver/nvidia/params",
        'RegistryDwords: "PeerMappingOverride=1;"\nRegistryDwordsPerDevice: ""',
    )
    return machine
