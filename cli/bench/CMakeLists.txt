# The tests check results in the same way.
add_library(bench-check STATIC pattern.c reference.c workload.c)
target_link_libraries(bench-check PUBLIC gdactl-dataplane m)

target_sources(cli-core PRIVATE
  collective.c command.c device.c json.c launch.c one_sided.c options.c pairs.c pairs_report.c
  plot.c rank.c report.c table.c timing.c)
target_link_libraries(cli-core PUBLIC gdactl-ctrl bench-check bench-kernels-cpu ${CMAKE_DL_LIBS})
