"""gdactl.experts and gdactl.deep_ep on 3 ranks, each of which makes all ranks' inputs."""

import unittest

import gdactl
import torch
from forks import DEVICE, ON_GPU, main
from gdactl import deep_ep
from gdactl.experts import Experts, Norm

RANKS, EXPERTS, TOP_K, HIDDEN, MOST = 3, 9, 4, 512, 12
LOCAL, TOKENS = EXPERTS // RANKS, (MOST, 0, 7)
SHAPE = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": MOST}
comm: gdactl.Comm


def inputs(rank, seed=0):
    """Small whole numbers, so that sums are exact."""
    torch.manual_seed(RANKS * seed + rank)
    x = torch.randint(-3, 4, (TOKENS[rank], HIDDEN)).bfloat16()
    ids = torch.rand(TOKENS[rank], EXPERTS + 2).argsort()[:, :TOP_K].sub(2).clamp(min=-1)
    return x, ids, torch.randint(1, 3, ids.shape).float()


def gains(ids, weights):
    """Expert e multiplies by e + 1."""
    return ((ids + 1) * weights).sum(1, keepdim=True)


def arriving(first, count=1, seed=0, without=None):
    sent = [inputs(rank, seed) for rank in range(RANKS) if rank != without]
    return torch.cat([x[((ids >= first) & (ids < first + count)).any(1)] for x, ids, _ in sent])


def local_gains(ids, weights):
    return gains(torch.where(ids < 0, -1, ids + comm.rank * LOCAL), weights)


def expert_gains():
    return (torch.arange(LOCAL) + comm.rank * LOCAL + 1).bfloat16()


class Calls(unittest.TestCase):
    def same(self, found, wanted):
        torch.testing.assert_close(found.float(), wanted.float(), rtol=0, atol=0)

    def check_gradients(self, layer):
        x, ids, weights = inputs(comm.rank)
        slope = torch.zeros_like(x)
        slope[:, :2] = 1
        y = layer(x.requires_grad_(), ids, weights.requires_grad_())
        y.backward(slope)
        self.same(y, x * gains(ids, weights))
        self.same(x.grad, slope * gains(ids, weights))
        self.same(weights.grad, (ids + 1) * (x * slope).sum(1, keepdim=True))

    def test_gradients_by_expert(self):
        experts = Experts(comm, **SHAPE)

        def layer(x, ids, weights):
            got = experts.dispatch(x, ids)
            return experts.combine(got.rows * expert_gains()[:, None, None], got.handle, weights)

        self.check_gradients(layer)
        experts.close()
        with self.assertRaisesRegex(gdactl.InvalidError, "closed"):
            experts.get_mask()

    def test_rows_in_a_window(self):
        experts = Experts(comm, **SHAPE)
        window = comm.window(2 * LOCAL * experts.capacity * HIDDEN)
        rows = window.torch(torch.bfloat16).view(LOCAL, -1, HIDDEN)
        x, ids, weights = inputs(comm.rank)
        got = experts.dispatch(x, ids, out=rows)
        self.same(rows[0, : got.counts[0]], arriving(comm.rank * LOCAL))
        rows *= expert_gains()[:, None, None]
        self.same(experts.combine(rows, got.handle, weights), x * gains(ids, weights))
        experts.close()

    def test_buffer_for_training(self):
        buffer = deep_ep.Buffer(comm)

        def layer(x, ids, weights):
            for_ranks, _, for_experts, in_rank, event = buffer.get_dispatch_layout(ids, EXPERTS)
            rows, local, scales, counts, handle, event = buffer.dispatch(
                *(x, None, for_ranks, None, in_rank, for_experts, ids, weights),
                expert_alignment=2,
                previous_event=event,
                async_finish=True,
            )
            event.current_stream_wait()
            first = comm.rank * LOCAL
            self.same(rows, arriving(first, LOCAL))
            self.same(buffer.dispatch(x.detach(), handle)[0], rows)
            self.assertEqual(
                counts, [(len(arriving(first + e)) + 1) // 2 * 2 for e in range(LOCAL)]
            )
            return buffer.combine((rows * local_gains(local, scales)).bfloat16(), handle)[0]

        self.check_gradients(layer)
        buffer.destroy()

    def test_buffer_for_decoding(self):
        buffer = deep_ep.Buffer(comm, low_latency_mode=True, enable_shrink=True, mask_timeout=60)
        batches = [inputs(comm.rank, seed) for seed in (0, 1)]
        options = {"return_recv_hook": True, "round_scale": True}
        calls = [buffer.low_latency_dispatch(*b[:2], MOST, EXPERTS, **options) for b in batches]
        for *_, hook in calls:
            hook()
        for seed, ((fp8, scales), counts, handle, _, _) in enumerate(calls):
            self.assertEqual(scales.stride(1), 1)
            rows = (fp8.float() * scales.repeat_interleave(128, -1)).bfloat16()
            for e in range(LOCAL):
                self.same(rows[e, : counts[e]], arriving(comm.rank * LOCAL + e, seed=seed))
            x, ids, weights = batches[seed]
            results = rows * expert_gains()[:, None, None]
            buffer.get_next_low_latency_combine_buffer(handle).copy_(results)
            # The next batch's dispatch is in flight, as when two overlap.
            hook = buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, **options)[-1]
            y = buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)[0]
            hook()
            self.same(y, x * gains(ids, weights))

        mask = torch.empty(RANKS, dtype=torch.int32)
        if comm.rank != 2:
            buffer.low_latency_update_mask_buffer(2, True)
            rows, counts, *_ = buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, use_fp8=False)
            self.same(rows[0, : counts[0]], arriving(comm.rank * LOCAL, seed=1, without=2))
            buffer.low_latency_query_mask_buffer(mask)
            self.assertEqual(mask.tolist(), [0, 0, 1])
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_query_mask_buffer(mask)
        self.assertEqual(mask.tolist(), [0, 0, 0])
        buffer.destroy()

    def test_elastic_buffer(self):
        buffer = deep_ep.ElasticBuffer(comm, num_max_tokens_per_rank=MOST, hidden=HIDDEN)
        x, ids, weights = inputs(comm.rank)
        first = comm.rank * LOCAL
        for sync in True, False:
            options = {"num_experts": EXPERTS, "expert_alignment": 4, "do_cpu_sync": sync}
            rows, local, scales, handle, _ = buffer.dispatch(x, ids, weights, **options)
            self.same(
                rows[: handle.psum_num_recv_tokens_per_scaleup_rank[-1]], arriving(first, LOCAL)
            )
            results = (rows * local_gains(local, scales)).bfloat16()
            y, returned, _ = buffer.combine(results, handle, scales, bias=x)
            self.same(y, x + x * gains(ids, weights))
            self.same(returned, weights * (ids >= 0))

            rows, _, scales, handle, _ = buffer.dispatch(x, ids, weights, do_expand=True, **options)
            for e, end in enumerate(handle.psum_num_recv_tokens_per_expert.tolist()):
                wanted = arriving(first + e)
                self.assertEqual((end - len(wanted)) % 4, 0)
                self.same(rows[end - len(wanted) : end], wanted)
            y = buffer.combine((rows * scales[:, None]).bfloat16(), handle)[0]
            self.same(y, x * (weights * (ids >= 0)).sum(1, keepdim=True))
        buffer.destroy()

    def test_norm(self):
        norm = Norm(comm, hidden=HIDDEN, max_tokens=8)
        torch.manual_seed(0)
        *parts, residual = torch.randn(RANKS + 1, 20, HIDDEN).bfloat16()
        gamma = torch.randn(HIDDEN).bfloat16()
        y, total, _ = norm(parts[comm.rank], residual, gamma, gamma_bias=1)
        self.same(total, sum(part.float() for part in parts).bfloat16() + residual)
        wanted = torch.nn.functional.rms_norm(total.float(), (HIDDEN,), gamma.float() + 1, 1e-6)
        torch.testing.assert_close(y, wanted.bfloat16())
        self.same(norm(parts[comm.rank][3], residual[3], gamma, gamma_bias=1)[0], y[3])
        fp8, _, scales = norm(parts[comm.rank], residual, gamma, gamma_bias=1, group_scales=True)
        found = fp8.float() * scales.repeat_interleave(128, -1)
        torch.testing.assert_close(found, wanted, rtol=0.07, atol=1e-3)
        norm.close()

    def test_bad_arguments(self):
        experts = Experts(comm, **SHAPE)
        x, ids, _ = inputs(0)
        for text, arguments in (
            ("x is .* must be", (x.float(), ids)),
            ("ids is .* must be", (x, ids[:, :2])),
            ("more than max_tokens", (x.repeat(2, 1), ids.repeat(2, 1))),
        ):
            with self.assertRaisesRegex(gdactl.InvalidError, text):
                experts.dispatch(*arguments)
        experts.close()


def setUpModule():
    global comm
    torch.set_default_device(DEVICE)
    comm = gdactl.join(memory="gpu" if ON_GPU else "host", gpu=DEVICE.index, timeout=100)


def tearDownModule():
    comm.close()


if __name__ == "__main__":
    main(RANKS)
