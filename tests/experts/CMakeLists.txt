add_collectives_suite(experts host-threads-mapped host-threads-tcp host-processes-direct
  gpu-threads-mapped gpu-threads-tcp gpu-processes-mapped)
add_collectives_suite(norm host-threads-mapped host-threads-tcp gpu-threads-mapped gpu-threads-tcp)
