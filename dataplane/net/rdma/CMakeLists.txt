# Needs rdma-core's headers only: library.c loads the rest when it is first needed.
target_sources(gdactl-dataplane PRIVATE
  completions.c connect.c create.c device.c devx.c direct.c failover.c gid.c gpu_probe.c gpu_queue.c keys.c
  exports.c library.c nic.c open.c pinned.c post.c qp.c raw_queue.c send_recv.c)
