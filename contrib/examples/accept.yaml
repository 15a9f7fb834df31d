# Accepts a cluster: measures each rail, and fails if a link is below 40 GB/s. Put in your hosts, or
# take the key out and run it inside a Slurm allocation. The same file serves
# `gdactl doctor --job` and `gdactl topology show --job`.
version: 1
ranks: 32
hosts: ["node[01-04]"]
ranks_per_host: 8
dataplane: {memory: gpu, timeout: 2m}
bench:
  operation: pairs
  rails: true
  size: 64M
  min-bandwidth: 40
