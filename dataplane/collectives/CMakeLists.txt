add_library(dataplane-policy STATIC describe.c levels.c plan.c policy.c)
target_link_libraries(dataplane-policy PUBLIC dataplane-headers)

target_sources(gdactl-dataplane PRIVATE activity.c arguments.c budget.c calls.c inter_team.c launch.c setup.c
  trace.c transfers.c)
