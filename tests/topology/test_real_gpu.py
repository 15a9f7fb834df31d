"""Discovery against what nvidia-smi says of this machine's GPUs."""

import re
import shutil

from case import main, skip
from harness import Case


class RealGpu(Case):
    def test_gpus_and_their_nvlinks(self):
        found = {gpu["uuid"]: gpu for gpu in self.host()["gpus"]}
        listed = re.findall(r"UUID: (GPU-[-\w]+)", self.run_program("nvidia-smi", "-L").stdout)
        self.assertTrue(listed)
        print(self.show().stdout)
        for uuid in listed:
            status = self.run_program("nvidia-smi", "nvlink", "--status", "-i", uuid).stdout
            links = found[uuid]["nvlink"]
            print(status, links)
            direct = 0 if links["switches"] else sum(peer["count"] for peer in links["peers"])
            self.assertEqual(
                direct + links["switches"] + links["others"],
                len(re.findall(r"Link \d+: [\d.]+ GB/s", status)),
            )
        self.check_round_trip()


if __name__ == "__main__":
    if not shutil.which("nvidia-smi"):
        skip("nvidia-smi is not installed")
    main()
