add_library(dataplane-policy STATIC plan.c policy.c)
target_link_libraries(dataplane-policy PUBLIC dataplane-headers)

target_sources(gdactl-dataplane PRIVATE activity.c arguments.c budget.c calls.c launch.c setup.c
  trace.c transfers.c)
