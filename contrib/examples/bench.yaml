# A checked all-reduce on this host: on its GPUs, or else in host memory.
version: 1
ranks: 2
dataplane: {timeout: 60s}
bench:
  operation: all_reduce
  minbytes: 1K
  maxbytes: 1M
  stepfactor: 4
