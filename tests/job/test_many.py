"""64 ranks join and finish a checked all-reduce."""

import time

from case import main
from jobs import Case, by_rank, subject


class Many(Case):
    def test_sixty_four(self):
        start = time.monotonic()
        done = self.launch(64, subject(), dataplane={"liveness": "1m"})
        print(f"{time.monotonic() - start:.2f} s")
        self.assertEqual(sorted(by_rank(done.stdout, "done")), list(range(64)))


main()
