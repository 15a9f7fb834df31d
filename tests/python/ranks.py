"""The package's calls on host memory. Each rank of a job of three runs this."""

import ctypes
import gc
import signal
import sys
import threading
import time
import types
import unittest
import weakref
from unittest import mock

import gdactl
import numpy
from gdactl import _arrays
from numpy.testing import assert_array_equal

comm = gdactl.join(memory="host", timeout=60)
rank, size = comm.rank, comm.size
after, before = (rank + 1) % size, (rank - 1) % size


def of(rank, dtype="float32", length=6):
    return (numpy.arange(length) % 3 + rank + 1).astype(dtype)


class Foreign:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OnGpu(Foreign):
    """Claims to be on GPU 0, and notes the stream that it is given."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        self.stream = stream
        return self.array.__dlpack__()


class Calls(unittest.TestCase):
    def test_every_reduction_of_every_numpy_type(self):
        ops = dict(sum=numpy.sum, prod=numpy.prod, max=numpy.max, min=numpy.min, avg=numpy.mean)
        for dtype in "i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8":
            for op, expected in ops.items():
                for wrap in numpy.asarray, Foreign:
                    x = of(rank, dtype)
                    comm.all_reduce(wrap(x), op=op)
                    assert_array_equal(x, expected([of(r, dtype) for r in range(size)], axis=0))

    def test_reductions_into_out(self):
        x, out, total = of(rank), numpy.zeros(6, "f4"), sum(map(of, range(size)))
        x.flags.writeable = False
        comm.reduce(x, out, root=1)
        assert_array_equal(out, total * (rank == 1))
        comm.all_reduce(x, out)
        assert_array_equal(out, total)
        comm.reduce_scatter(x, out[:2], op="max")
        assert_array_equal(out, [*of(size - 1)[2 * rank : 2 * rank + 2], *total[2:]])

    def test_any_type_is_moved(self):
        for dtype in "f4", "i2", "c16", ">f8", "S3":
            x, out = of(rank, dtype), numpy.zeros((size, 6), dtype)
            comm.all_gather(x, out)
            assert_array_equal(out, [of(r, dtype) for r in range(size)])
            comm.all_to_all(x)
            assert_array_equal(x, out[:, 2 * rank : 2 * rank + 2].ravel())
            x = of(rank, dtype)
            comm.broadcast(x, root=2)
            assert_array_equal(x, of(2, dtype))

    def test_empty_arrays_and_scalars(self):
        for wrap in numpy.asarray, Foreign:
            comm.all_reduce(wrap(numpy.zeros((0, 4))))
            x = numpy.array(2.0)
            comm.all_reduce(wrap(x))
            self.assertEqual(x, 2 * size)

    def test_sends(self):
        got = numpy.zeros(300_000, "f4")
        comm.send_recv([(of(rank, length=got.size), after)], [(Foreign(got), before)])
        assert_array_equal(got, of(before, length=got.size))
        if rank == 0:
            comm.send(of(7), 2)
        elif rank == 2:
            comm.recv(got[:6], 0)
            assert_array_equal(got[:6], of(7))

    def test_a_wait_lets_other_threads_run(self):
        x = of(rank)
        thread = threading.Thread(target=comm.all_reduce, args=[x])
        with comm.split(0) as other:
            # The others begin only once rank 0 has made a call beside its waiting thread.
            if rank == 0:
                thread.start()
                time.sleep(0.05)
            other.barrier()
            if rank != 0:
                thread.start()
            thread.join()
        assert_array_equal(x, sum(map(of, range(size))))

    def test_split(self):
        part = comm.split(None if rank == 1 else 5, key=-rank)
        if rank == 1:
            self.assertIsNone(part)
            return
        with part:
            self.assertEqual((part.rank, part.size, part.gpu), (int(rank == 0), 2, None))
        with self.assertRaisesRegex(gdactl.InvalidError, "closed"):
            part.barrier()

    def test_an_array_outlives_its_window_and_communicator(self):
        with comm.split(0) as part:
            windows = part.window(24), part.window(24), part.window(8 * rank)
            x, y, z = (window.numpy("f4") for window in windows)
            assert_array_equal(z, numpy.zeros(2 * rank))
            x[:] = of(rank)
            part.all_reduce(x, y)
            assert_array_equal(windows[1].numpy("f4"), sum(map(of, range(size))))
            windows[0].close()
            memory = weakref.ref(windows[0]._memory)
        windows[1].close()
        del windows
        gc.collect()
        assert_array_equal([x, y], [of(rank), sum(map(of, range(size)))])
        del x
        gc.collect()
        self.assertIsNone(memory())

    def test_bad_arguments_leave_the_communicator_usable(self):
        x, fixed = of(rank), numpy.frombuffer(bytes(24), "f4")
        for message, call in [
            ("not contiguous", lambda: comm.all_reduce(x[::2])),
            ("not contiguous", lambda: comm.all_reduce(Foreign(x.reshape(2, 3).T))),
            ("read-only", lambda: comm.all_reduce(fixed)),
            ("read-only", lambda: comm.recv(fixed, after)),
            ("on GPU 0, but the communicator is on host", lambda: comm.all_reduce(OnGpu(x))),
            ("cannot reduce int16", lambda: comm.all_reduce(of(0, "i2"))),
            ("cannot reduce >f4", lambda: comm.all_reduce(of(0, ">f4"))),
            ("Python objects", lambda: comm.broadcast(of(0, "O"), root=0)),
            ("float32, but out is of int32", lambda: comm.all_reduce(x, of(0, "i4"))),
            ("as 1 to 3", lambda: comm.all_gather(x, of(0))),
            ("as 3 to 1", lambda: comm.reduce_scatter(x, of(0))),
            ("do not divide", lambda: comm.all_to_all(x[:4])),
            ("'mean'", lambda: comm.all_reduce(x, op="mean")),
            ("root is 4294967296", lambda: comm.broadcast(x, root=2**32)),
            ("nbytes is -1", lambda: comm.window(-1)),
            ("memory is 'cpu'", lambda: gdactl.join(memory="cpu")),
            ("timeout is -1", lambda: gdactl.join(timeout=-1)),
            ("job_id", lambda: gdactl.join(job_id=b"short", size=2)),
        ]:
            with self.assertRaisesRegex(gdactl.InvalidError, message):
                call()
        with self.assertRaisesRegex(TypeError, "a list is not an array"):
            comm.all_reduce([1.0])
        assert_array_equal(x, of(rank))
        comm.barrier()

    def test_ranks_that_disagree_get_an_error(self):
        with comm.split(0) as part, self.assertRaisesRegex(gdactl.MismatchError, "all_reduce"):
            part.all_reduce(of(rank, length=6 + rank))

    def test_the_programs_wakeup_descriptor_is_put_back(self):
        comm.barrier()
        self.assertEqual(signal.set_wakeup_fd(-1), -1)

    def test_streams_with_arrays_that_only_claim_to_be_on_a_gpu(self):
        class CuPyArray:
            def __init__(self, array):
                self.array, self.data = array, types.SimpleNamespace(device_id=0)
                self.data.ptr = array.ctypes.data

            def __getattr__(self, name):
                return getattr(self.array, name)

        cuda = types.SimpleNamespace(get_current_stream=lambda gpu: types.SimpleNamespace(ptr=77))
        cupy = types.SimpleNamespace(ndarray=CuPyArray, cuda=cuda)
        with comm.split(0) as part, mock.patch.dict(sys.modules, cupy=cupy):
            part._gpu = 0  # the library, on host memory, ignores streams
            with self.assertRaisesRegex(ValueError, "on host memory, but .* on GPU 0"):
                part.all_reduce(of(rank))
            with self.assertRaisesRegex(ValueError, "different current streams"):
                part.all_reduce(CuPyArray(of(rank)), OnGpu(of(rank)))
            for kind, stream in (CuPyArray, 77), (OnGpu, 0):
                x = kind(of(rank))
                part.all_reduce(x)
                self.assertEqual(list(part._streams), [stream])
                self.assertTrue(kind is CuPyArray or x.stream == 1)
                alive = weakref.ref(x)
                del x
                self.assertIsNotNone(alive())
                part.synchronize()
                self.assertIsNone(alive())
            part.barrier()
            self.assertEqual(list(part._streams), [77])
            comm.barrier()
            part.abort()  # and closing does not raise what the program knows

    def test_a_second_communicator_takes_the_host_arrays(self):
        with (
            mock.patch.object(gdactl.lib, "gda_comm_gpu", side_effect=[0, -1] * 2),
            mock.patch.dict("os.environ", GDA_MEMORY="host"),
            gdactl.join() as both,
        ):
            with both.split(0, -rank) as part:
                x, y, got = of(rank), OnGpu(of(rank)), numpy.zeros(6, "f4")
                both.send_recv([(x, after)], [(got, before)])
                part.broadcast(x, root=0)
                part.all_reduce(y, op="min")
                assert_array_equal([got, x, y.array], [of(before), of(size - 1), of(0)])
                with self.assertRaisesRegex(ValueError, "on GPU 0, but .* on host memory"):
                    part.all_reduce(x, y)
                both.barrier()
                part.abort()
                self.assertRaises(gdactl.AbortedError, part.all_reduce, x)
        self.assertRaisesRegex(ValueError, "closed", both.all_reduce, x)

    def test_a_versioned_capsule_with_an_offset_that_is_read_only(self):
        x, shape = of(rank), (ctypes.c_int64 * 1)(4)
        tensor = _arrays.DLTensor(x.ctypes.data, 1, 0, 1, 2, 32, 1, shape, None, 8)
        managed = _arrays.DLVersioned(major=1, flags=1, tensor=tensor)
        kinds = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new = ctypes.PYFUNCTYPE(*kinds)(("PyCapsule_New", ctypes.pythonapi))
        array, out, name = Foreign(x), numpy.zeros(4, "f4"), b"dltensor_versioned"
        array.__dlpack__ = lambda **_: new(ctypes.addressof(managed), name, None)
        comm.all_reduce(array, out)
        assert_array_equal(out, sum(map(of, range(size)))[2:])
        with self.assertRaisesRegex(ValueError, "read-only"):
            comm.all_reduce(array)


with comm:
    unittest.main(failfast=True)
