"""`gdactl bench` on host memory: its flags, its table and its JSON."""

import copy
import json
import re
from xml.etree import ElementTree

import jsonschema
import machine
from bench import CHECKED, ON_TOKENS, ONE_SIDED, Case, rows, wrong
from case import main


class Sweeps(Case):
    def sizes(self, flags):
        return [int(row[0]) for row in rows(self.bench(f"put -n 1 {flags}").stdout)]

    def test_sizes(self):
        self.assertEqual(self.sizes("-b 8 -e 100 -f 3"), [8, 24, 72])
        self.assertEqual(self.sizes("-b 0 -e 4 -f 2"), [0, 1, 2, 4])
        self.assertEqual(self.sizes("-b 1K -e 2K -i 512"), [1024, 1536, 2048])
        self.assertEqual(self.sizes("-b 1.5KiB -e 2M"), [1536, 1536 + 2**20])
        self.assertEqual(self.sizes("-e 128"), [8, 32, 128])
        self.assertEqual(self.sizes("--minbytes=1 --maxbytes 4G -f2147483647 -e1M"), [1])

    def test_no_flags(self):
        table = self.bench("reduce_scatter").stdout
        self.assertEqual([int(row[0]) for row in rows(table)], [1024 * 4**i for i in range(8)])

    def test_every_operation_on_both_clocks(self):
        self.assertLessEqual({"reduce_scatter", *ONE_SIDED}, set(CHECKED))
        for operation in sorted(set(CHECKED) - set(ON_TOKENS)):
            for clock, ranks in (("host", 3), ("device", 2)):
                with self.subTest(operation=operation, clock=clock):
                    flags = f"-b 1K -e 64K -f 64 -n 2 --ranks {ranks} --timing {clock}"
                    document = self.checked(f"{operation} {flags}", 2)
                    self.assertEqual(document["operation"], operation)
                    self.assertEqual(document["config"]["timing"], clock)

    def test_operations_on_tokens(self):
        for words, count in (
            ("dispatch --experts 7 --top-k 3 -d all", 4),
            ("dispatch --experts 7 --top-k 3 --layout rank --team-size 2", 2),
            ("combine --experts 7 --top-k 3", 2),
            ("combine --experts 7 --top-k 9 --layout packed --buffers ordinary", 2),
            ("all_reduce_norm -d all", 6),
        ):
            with self.subTest(words=words):
                document = self.checked(f"{words} --tokens 2:9 --hidden 384 -n 2 --ranks 3", count)
                self.assertEqual({row["count"] for row in document["results"]}, {768, 3072})
                self.assertEqual(document["config"]["hidden"], 384)
        for words, text in (
            ("all_reduce --tokens 4", "not for all_reduce"),
            ("all_reduce_norm --top-k 4", "not for all_reduce_norm"),
            ("dispatch --tokens 4:2", "--tokens"),
            ("dispatch --tokens 4 -e 1M", "takes the place"),
            ("dispatch --hidden 200", "multiple of 128"),
            ("combine -d float", "does not take float"),
            ("combine --timing device", "takes neither"),
        ):
            with self.subTest(words=words):
                self.assertIn(text, self.bench(words, status=2).stderr)

    def test_ordinary_buffers_and_another_root(self):
        for operation, root in (("all_reduce", -1), ("reduce", 2), ("broadcast", 2)):
            document = self.checked(f"{operation} -b 1M -e 1M -n 1 -g 3 -r 2 --buffers ordinary", 1)
            self.assertEqual(document["config"]["buffers"], "ordinary")
            self.assertEqual(int(document["results"][0]["root"]), root)

    def test_registered_buffers(self):
        document = self.checked("all_reduce -b 1M -e 1M -n 1 -R 1", 1)
        self.assertEqual(document["config"]["buffers"], "registered")

    def test_a_barrier_has_one_unchecked_row(self):
        (result,) = self.document("barrier --ranks 3")["results"]
        self.assertEqual((result["size"], wrong(result)), (0, [None, None]))
        self.assertGreater(result["out_of_place"]["time"], 0)

    def test_the_plot_has_a_point_for_each_row_that_has_a_size(self):
        for number, (flags, points) in enumerate(
            (("all_gather -b 8 -e 8K -f 32", [2] * 4), ("put -e 8", [1] * 2), ("barrier", [0] * 4))
        ):
            self.bench(f"{flags} -n 2 --plot {number}.svg", cwd=self.scratch)
            image = ElementTree.parse(self.scratch / f"{number}.svg")
            dots = image.findall(".//{*}path[@stroke-linecap='round']")
            self.assertEqual([path.get("d").count("M") for path in dots], points)
            self.assertNotRegex(ElementTree.tostring(image.getroot()).decode(), "nan|inf")

    def test_every_type_and_reduction(self):
        self.check_types_and_reductions("-b 4K -e 4K --ranks 3")

    def test_one_rank_and_more_ranks_than_cores(self):
        for ranks in (1, 8):
            document = self.checked(f"reduce_scatter -b 8 -e 128K -f 128 -n 2 -g {ranks}", 3)
            devices = document["config"]["devices"]
            self.assertEqual([device["rank"] for device in devices], list(range(ranks)))
            self.assertEqual(len({device["pid"] for device in devices}), ranks)

    def test_flags_beat_variables(self):
        env = {"GDA_CHANNELS": "3", "GDA_BLOCKS": "2"}
        for flags, channels, blocks in (("", 3, 2), ("--channels 2 --blocks 1", 2, 1)):
            document = self.document(f"reduce_scatter -b 1M -e 1M -n 1 {flags}", env=env)
            self.assertEqual(document["config"]["channels"], channels)
            self.assertEqual(document["results"][0]["blocks"], blocks)

    def test_warnings_come_once(self):
        done = self.bench("reduce_scatter -e 1K -G 5 --format json", env={"GDA_BLOKS": "1"})
        self.assertEqual(done.stderr.count("GDA_BLOKS is not a setting"), 1)
        self.assertEqual(done.stderr.count("-G is ignored"), 1)
        self.assertEqual(self.parse(done.stdout)["results"][0]["actual_iterations"], 20)


class Table(Case):
    def test_collective(self):
        table = self.bench("reduce_scatter -b 1000 -e 1000 -d half -o max --ranks 3").stdout
        (line,) = re.findall(r"(?m)^[^#].*", table)
        ends = [field.end() for field in re.finditer(r"\S+", line)]
        self.assertEqual(ends[:5], [12, 26, 36, 44, 52])
        self.assertEqual(ends[5:], [61, 69, 77, 85, 94, 102, 110, 118])
        # A third of 1000 bytes, rounded down to 16, is 320.
        self.assertEqual(line.split()[:5], ["960", "160", "half", "max", "-1"])
        for pattern in (
            r"^#  Rank  2 Pid +\d+ on \S+ device cpu",
            r"^# Path: mapped",
            r"^# Copy rate: [\d.]+ GB/s",
            r"^# Out of bounds values : 0 OK$",
            r"^# Avg bus bandwidth    : \d",
            r"^# Share of copy rate   : [\d.]+%",
            r"^# Collective test concluded: reduce_scatter_perf$",
        ):
            self.assertRegex(table, f"(?m){pattern}")

    def test_one_sided(self):
        for operation, meaning in (("get", "one operation of a stream"), ("packet", "one way")):
            table = self.bench(f"{operation} -b 24 -e 24 -n 5").stdout
            ((size, time, _, rate, errors),) = rows(table)
            self.assertEqual((size, errors), ("24", "0"))
            self.assertAlmostEqual(float(rate), 1 / float(time), delta=0.001 + 0.1 * float(rate))
            self.assertIn(meaning, table)

    def test_unchecked_is_not_called_ok(self):
        table = self.bench("reduce_scatter -e 1K -c 0", "-J", self.scratch / "x.json").stdout
        self.assertEqual([rows(table)[0][column] for column in (8, 12)], ["N/A", "N/A"])
        self.assertNotRegex(table, r"(?m)OK$")
        document = self.parse((self.scratch / "x.json").read_text())
        self.assertEqual(wrong(document["results"][0]), [None, None])
        self.assertIsNone(document["out_of_bounds"]["count"])


class Paths(Case):
    def test_the_path_to_the_peers_is_named(self):
        for path in ("mapped", "tcp", "copy"):
            with self.subTest(path=path):
                flags = f"put -e 8 -n 1 --path {path} --channels 2"
                self.assertIn(f"# Path: {path}, 2 channels", self.bench(flags).stdout)
                devices = self.checked(flags, 1)["config"]["devices"]
                self.assertEqual([device["paths"] for device in devices], [[path]] * 2)

    def test_tcp_beside_rdma_nics_draws_a_warning(self):
        machine.server(self.scratch / "server")
        machine.Machine(self.scratch / "laptop")
        for root, path, count in (
            ("server", "tcp", 1),
            ("server", "mapped", 0),
            ("laptop", "tcp", 0),
        ):
            env = {"HWLOC_FSROOT": str(self.scratch / root)}
            errors = self.bench(f"put -e 8 -n 1 --path {path}", env=env).stderr
            warning = r"rank 0 has RDMA NICs \(mlx5_.*took tcp; verbs: it is not among the allowed"
            self.assertEqual(len(re.findall(warning, errors)), count, errors)


class Json(Case):
    def close(self, got, wanted):
        self.assertAlmostEqual(got / wanted, 1, places=4)

    def test_collective_arithmetic(self):
        document = self.checked("reduce_scatter -b 4K -e 16K -f 4 -n 3 -w 2 --ranks 4", 2)
        bus = []
        for result in document["results"]:
            self.assertEqual(result["count"] * 4 * 4, result["size"])
            self.assertEqual(result["actual_iterations"], 3)
            for timing in (result["out_of_place"], result["in_place"]):
                self.close(timing["alg_bw"], result["size"] / timing["time"] / 1000)
                self.close(timing["bus_bw"], timing["alg_bw"] * 3 / 4)
                bus.append(timing["bus_bw"])
            # Four buffers are read, and four quarters written.
            moved = 5 * result["out_of_place"]["alg_bw"]
            self.close(result["copy_share"], moved / document["copy_rate"]["bandwidth"])
        self.close(document["average_bus_bandwidth"]["bandwidth"], sum(bus) / 4)

    def test_each_collective_has_its_own_factors(self):
        for operation, count, bus, moved in (
            ("all_reduce", 3072, 1.5, 8),
            ("all_gather", 768, 0.75, 5),
            ("broadcast", 3072, 1, 5),
            ("reduce", 3072, 1, 5),
            ("alltoall", 768, 0.75, 8),
            ("alltoallv", 768, 0.75, 8),
            ("sendrecv", 3072, 1, 8),
        ):
            document = self.checked(f"{operation} -b 12K -e 12K -n 1 --ranks 4", 1)
            (result,) = document["results"]
            rate = result["out_of_place"]["alg_bw"]
            self.assertEqual((result["size"], result["count"]), (12288, count))
            self.close(result["out_of_place"]["bus_bw"], rate * bus)
            self.close(result["copy_share"], moved * rate / document["copy_rate"]["bandwidth"])

    def test_one_sided_arithmetic(self):
        (result,) = self.checked("accumulate -b 20 -e 20 -n 7", 1)["results"]
        self.assertEqual((result["size"], result["actual_iterations"]), (16, 7))
        self.close(result["bandwidth"], 16 / result["time"] / 1000)
        self.close(result["rate"], 1 / result["time"])

    def test_a_file_is_never_overwritten_and_holds_no_environment(self):
        (self.scratch / "x.json").write_text("kept")
        done = self.bench("put -e 8 -n 1 -J x.json", cwd=self.scratch, env={"TOKEN": "s3cret"})
        self.assertEqual((self.scratch / "x.json").read_text(), "kept")
        self.assertIn("x.1.json", done.stdout)
        text = (self.scratch / "x.1.json").read_text()
        self.assertEqual(len(self.parse(text)["results"]), 1)
        self.assertNotIn("s3cret", text)

    def test_arguments_stay_text(self):
        name = 'a"\\\x1b\udcff.json'
        document = self.document("put -e 8 -n 1 -J", name, cwd=self.scratch)
        self.assertIn('a"\\\x1b?.json', document["args"])

    def test_the_schema_refuses(self):
        good = self.document("reduce_scatter -e 1K")
        for damage in (
            lambda document: document.pop("version"),
            lambda document: document["results"].clear(),
            lambda document: document["results"][0].pop("out_of_place"),
            lambda document: document["results"][0]["in_place"].update(nwrong="0"),
            lambda document: document.update(version=1),
        ):
            document = copy.deepcopy(good)
            damage(document)
            with self.assertRaises(jsonschema.ValidationError):
                self.parse(json.dumps(document))


class Refusals(Case):
    def refused(self, words, message, status=2, **more):
        with self.subTest(words=words):
            done = self.bench(words, status=status, **more)
            self.assertEqual(rows(done.stdout), [])
            self.assertEqual(len(re.findall(message, done.stderr)), 1, done.stderr)

    def test_numbers(self):
        for flag in "-b -e -i -f -n -w -c -G -a --ranks --blocks --channels --timeout".split():
            for value in ("-2", "8foo", "18446744073709551617"):
                self.refused(f"reduce_scatter {flag} {value}", f"{flag}.*'{value}'")
        for value in ("-2", "8foo"):
            self.refused("put", f"GDA_BLOCKS.*'{value}'", env={"GDA_BLOCKS": value})

    def test_sizes_that_wrap_when_scaled(self):
        # 2^64, 2^64 + 2^30, and one that fits until it is doubled.
        for size in ("17179869184G", "17179869185G", "8388608T"):
            self.refused(f"put -e {size}", "too large")

    def test_nonsense(self):
        self.refused("put -b 2K -e 1K", "above the last")
        self.refused("put -b 1 -e 2 -i 0", "never reach")
        self.refused("reduce -r 2 --ranks 2", "only 2 ranks")
        self.refused("put -n 0", "'0'")
        self.refused("put --ranks 1", "at least 2 ranks")
        self.refused("put -d float16", "'float16'")
        self.refused("put --path mapped,rdma", "'rdma' is not a path")
        self.refused("scatter_reduce", "'scatter_reduce'")

    def test_what_this_machine_cannot_do(self):
        self.refused("reduce_scatter -b 200T -e 200T", "lower -e", status=1)
        self.refused(f"put -e 8 -J {self.scratch}/none/x.json", "cannot write", status=1)
        hidden = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
        self.refused("put --memory gpu", "try --memory host", status=1, env=hidden)


if __name__ == "__main__":
    main()
