# The tests check results in the same way.
add_library(bench-check STATIC
  expert_layer.c layer_memory.c norm_layer.c pattern.c reference.c workload.c)
target_compile_options(bench-check PRIVATE -ffp-contract=off)
target_link_libraries(bench-check PUBLIC gdactl-dataplane m)

target_sources(cli-core PRIVATE
  collective.c command.c device.c files.c json.c launch.c layers.c nccl_flags.c one_sided.c
  options.c plot.c rank.c report.c table.c timing.c
  pairs/baseline.c pairs/command.c pairs/control.c pairs/dead_hosts.c pairs/findings.c
  pairs/heat_map.c pairs/json.c pairs/judge.c pairs/leader.c pairs/measure.c pairs/rank.c
  pairs/schedule.c pairs/survey.c pairs/table.c
  transfer/command.c transfer/rank.c transfer/report.c)
target_link_libraries(cli-core PUBLIC gdactl-ctrl bench-check bench-kernels-cpu ${CMAKE_DL_LIBS})
